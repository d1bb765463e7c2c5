"""Gives generated jobs to the real toolkit and to trainit, and compares what the script sees.

Usage: differential.py TRAINIT FIRST_SEED COUNT, with SAGEMAKER_BASE_DIR an empty folder.
"""

import json
import os
import random
import struct
import subprocess
import sys
import unicodedata
from pathlib import Path

from sagemaker_training import trainer

BASE = Path(os.environ["SAGEMAKER_BASE_DIR"])
SEEN = BASE / "seen"
SCRIPT = f"""import os, sys
open({str(SEEN)!r}, "w").write(ascii([sys.argv, os.getcwd(), dict(os.environ)]))
"""
# The toolkit adds its own module path; trainit, its host name library and its own variables.
DOCUMENTED = ("PYTHONPATH", "PYTHONUNBUFFERED", "LD_PRELOAD", "TRAINIT_")

NEAR_JSON = [
    *"007 .5 5. +3 -0 -0.0 0e0 1E5 1e 0x1F 1_000 1e999 -1e999 1e-999 NaN -NaN nan".split(),
    *"Infinity -Infinity inf True None TRUE null nul [1,] [,] {,} {} [] [[]] ['a'] 1,2".split(),
    *["", " ", " 5 ", "\t[1]\r\n", "\f1", "\u00a01", "\ufeff1", "1 2", "١٢", "1٢", '"a"b', '"'],
    *['{"a":1,}', '{"a":1,"b":2,"a":3}', "{1:2}", '"\\x41"', '"\\u00e"', '"\\/"', '"a\tb"'],
    *['["\\ud800"]', '["\\udc00\\ud800"]', '["\\ud83d\\u0041"]', '["\\u0000"]', '"\\uD83D\\uDE80"'],
    *["%{rank}", "%%{x}", "$HOME", "`id`", "a;b", "--", "-h", "*", "\\", "#"],
]
KEY_LETTERS = "abcxyzABC019__--. éßŉǆσ日🚀"
TEXT_LETTERS = "abc XYZ019'\"\\/,=:{}[]%$\n\r\t\b\f\x1b\x7f\x85\xa0\xadé日\u0301\u2028\ufeff🚀"
NEVER_ASSIGNED = "\ue000\uffff\U000f0000\U0010ffff"


def character(rng):
    if rng.random() < 0.85:
        return rng.choice(TEXT_LETTERS + NEVER_ASSIGNED)
    # Python and trainit may follow different versions of Unicode.
    while True:
        letter = chr(rng.randrange(1, 0x20000))
        if unicodedata.category(letter) not in ("Cn", "Cs"):
            return letter


def text(rng):
    return "".join(character(rng) for _ in range(rng.randrange(9)))


def key(rng):
    return "".join(rng.choices(KEY_LETTERS, k=rng.choice([0, 1, 1, 2, 2, 3, 5, 8])))


def number(rng):
    return rng.choice(
        [
            rng.randint(-9, 9),
            rng.getrandbits(rng.randrange(1, 200)) * rng.choice([1, -1]),
            struct.unpack("d", rng.randbytes(8))[0],
            rng.random() * 10 ** rng.randint(-8, 20),
            float(f"{rng.randint(-999, 999)}e{rng.randint(-8, 18)}"),
            2.0 ** rng.randint(-60, 60) * rng.choice([1, 3, 5]),
        ]
    )


def value(rng, depth=0):
    makers = [
        lambda: rng.choice([None, True, False]),
        lambda: number(rng),
        lambda: text(rng),
        lambda: [value(rng, depth + 1) for _ in range(rng.randrange(5))],
        lambda: {text(rng): value(rng, depth + 1) for _ in range(rng.randrange(4))},
    ]
    return rng.choice(makers if depth < 3 else makers[:3])()


def encoded(rng):
    return json.dumps(value(rng), ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))


def damaged(rng):
    whole = json.dumps(value(rng), ensure_ascii=False)
    cut = rng.randrange(len(whole))
    return whole[:cut] + rng.choice(["", ",", " ", "0", ".", "e", "-"]) + whole[cut + 1 :]


def as_submitted(rng):
    """A value as the SDK, the raw API or a hand-written file might carry it."""
    makers = [encoded, encoded, damaged, text, value, lambda rng: str(value(rng))]
    makers.append(lambda rng: rng.choice(NEAR_JSON))
    makers.append(lambda rng: format(float(number(rng)), rng.choice([".3f", ".20e", ".17G"])))
    return rng.choice(makers)(rng)


def files(rng):
    hyperparameters = {key(rng): as_submitted(rng) for _ in range(rng.randrange(20))}
    hyperparameters |= {f"sagemaker_{key(rng)}": as_submitted(rng) for _ in range(rng.randrange(3))}
    reserved = {
        "sagemaker_region": '"eu-west-1"',
        "sagemaker_job_name": "job-1",
        "sagemaker_container_log_level": rng.choice(["30", "40"]),
        "sagemaker_submit_directory": "s3://bucket/code.tar.gz",
        "_tuning_objective_metric": "auc",
    }
    hyperparameters |= dict(rng.sample(sorted(reserved.items()), rng.randrange(5)))
    hyperparameters["sagemaker_program"] = rng.choice(["train.py", '"train.py"'])

    hosts = ["localhost", *(f"127.0.0.{n}" for n in rng.sample(range(2, 20), rng.randrange(4)))]
    rng.shuffle(hosts)
    resources = {"current_host": "localhost", "hosts": hosts, f"extra_{key(rng)}": value(rng)}
    if rng.random() < 0.5:
        groups = {"b": hosts[::2], "a": hosts[1::2]}
        resources["instance_groups"] = [
            {"instance_group_name": name, "instance_type": "ml.m5.large", "hosts": members}
            for name, members in groups.items()
            if members
        ]
        resources["current_group_name"] = "a" if "localhost" in groups["a"] else "b"
        if rng.random() < 0.5:
            hyperparameters["sagemaker_distribution_instance_groups"] = '["b"]'
    if rng.random() < 0.3:
        resources["topology"] = value(rng)
    channels = {f"c{key(rng)}": {"TrainingInputMode": "File"} for _ in range(rng.randrange(3))}
    return {
        "hyperparameters": hyperparameters,
        "resourceconfig": resources,
        "inputdataconfig": channels,
    }


def run_toolkit():
    """The toolkit's own `train`, in a fork, since importing it takes far longer than a job."""
    if (pid := os.fork()) == 0:
        log = os.open(BASE / "toolkit.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 2)
        try:
            trainer.train()
        except SystemExit as stop:
            os._exit(stop.code)
    assert os.waitpid(pid, 0)[1] == 0, (BASE / "toolkit.log").read_text()


def run_trainit():
    done = subprocess.run([sys.argv[1], "train"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def seen_under(launcher):
    launcher()
    argv, cwd, env = eval(SEEN.read_text())
    SEEN.unlink()
    return {"argv": argv, "cwd": cwd} | {
        k: v for k, v in env.items() if not k.startswith(DOCUMENTED)
    }


def main():
    first, count = map(int, sys.argv[2:])
    for folder in ["code", "input/config", "output"]:
        (BASE / folder).mkdir(parents=True, exist_ok=True)
    (BASE / "code/train.py").write_text(SCRIPT)
    agreed = 0
    for seed in range(first, first + count):
        rng = random.Random(seed)
        for name, content in files(rng).items():
            written = json.dumps(content, ensure_ascii=rng.random() < 0.5)
            (BASE / f"input/config/{name}.json").write_text(written, encoding="utf-8")
        theirs, ours = seen_under(run_toolkit), seen_under(run_trainit)
        agreed += theirs == ours
        for name in sorted(theirs.keys() | ours.keys()):
            if theirs.get(name) != ours.get(name):
                print(f"seed {seed}, {name!a}\n  {theirs.get(name)!a}\n  {ours.get(name)!a}")
    print(f"{agreed} of {count} agree")


main()
