//! Other ways to render hyperparameters.

use serde_json::{Value, json};

use crate::base::{Base, Seen};
use crate::support::{need, run};

#[test]
fn each_style_has_its_form() {
    let base = Base::new();
    base.hyperparameters(json!({
        "amp": "true", "ema": "False", "layers": "[1, \"a\"]", "name": "a,b", "opt": "{\"lr\": null}",
    }));
    for (style, expected) in [
        ("toolkit", "--amp True --ema False --layers [1, 'a'] --name a,b --opt lr=None"),
        ("json", r#"--amp true --ema false --layers [1,"a"] --name a,b --opt {"lr":null}"#),
        ("bare-flags", r#"--amp --layers [1,"a"] --name a,b --opt {"lr":null}"#),
        ("key-value", r#"amp=true ema=false layers=[1,"a"] name=a,b opt={"lr":null}"#),
        ("hydra", "amp=true ema=false layers=[1,a] name='a,b' opt={lr:null}"),
    ] {
        let seen = Seen::one(&run(base.train().env("TRAINIT_HYPERPARAMETER_STYLE", style)));
        assert_eq!(seen.args.join(" "), expected);
        assert_eq!(seen.var("SM_USER_ARGS"), Some(&*json!(seen.args).to_string()));
    }
}

#[test]
fn hydra_reads_back_what_was_submitted() {
    let (base, hydra) = (Base::empty(), need("hydra"));
    let base = base.with_python(hydra);
    base.write(
        "code/train.py",
        "import json, hydra, omegaconf\n\
         @hydra.main(version_base=None)\n\
         def main(config): print(json.dumps(omegaconf.OmegaConf.to_container(config)))\n\
         main()",
    );
    let texts = [
        "",
        "3.10",
        "null",
        "inf",
        "a,b",
        " a b ",
        "it's",
        "\\",
        "a\\'b\\\\",
        "c:\\d",
        "日本\n",
        "f(x)",
        "s3://bucket/a-b.csv",
        "[x]",
        "k=v",
        "\"q\"",
    ];
    let mut submitted: Value =
        texts.iter().enumerate().map(|(n, t)| (format!("t{n}"), *t)).collect();
    submitted["all"] = json!({"a b:c": texts, "n": [1, -2.5, 1e-5, 1e20, true, null, {}]});
    let fields = submitted.as_object().unwrap().iter();
    base.hyperparameters(
        fields.map(|(key, value)| (format!("+{key}"), value.to_string())).collect(),
    );
    let finished = run(base.train().arg("--hyperparameter-style=hydra"));
    assert_eq!(
        serde_json::from_str::<Value>(&finished.assert_success().stdout).unwrap(),
        submitted
    );
}
