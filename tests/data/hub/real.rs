//! The real hub, with its own client reading what trainit has staged.

use std::process::Command;
use std::time::Duration;

use crate::kit::Scratch;
use crate::support::{Finished, Process, need};

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
/// The repository also has its weights in many other formats.
const FILES: &str = "{*.json,*.txt,*.safetensors}";
const CACHE: &str = ".cache/huggingface/hub";

/// A job that stages the model, with this machine's way to the hub.
fn job(s: &Scratch, dest: &str, command: &[&str]) -> Finished {
    let is_needed = |name: &str| {
        ["HF_ENDPOINT", "HF_HUB_DISABLE_XET", "SSL_CERT_FILE"].contains(&name)
            || name.to_ascii_lowercase().ends_with("_proxy")
    };
    let mut job: Command = s.trainit();
    job.envs(std::env::vars().filter(|(name, _)| is_needed(name)));
    job.args(["--data", &format!("{dest}=hf://{MODEL}/{FILES}"), "--"]).args(command);
    Process::spawn(&mut job).deadline(Duration::from_secs(300)).wait()
}

#[test]
#[ignore = "heavy: downloads a model from the hub"]
fn from_pretrained_finds_a_staged_model_and_downloads_nothing() {
    let (s, python) = (Scratch::new(), need("trainers").join("bin/python"));
    let script = format!(
        "import transformers as t, huggingface_hub as h
words = t.AutoTokenizer.from_pretrained('{MODEL}')('hello', return_tensors='pt')
print('shape', *t.AutoModel.from_pretrained('{MODEL}')(**words).last_hidden_state.shape)
assert not h.scan_cache_dir().warnings"
    );
    let blobs = || s.sh(&format!("stat -c '%n %i' {CACHE}/*/blobs/*"));
    let offline = ["env", "HF_HUB_OFFLINE=1", python.to_str().unwrap(), "-c", &script];
    job(&s, CACHE, &offline).assert_success().assert_stdout_has("shape 1 3 384");
    let staged = blobs();
    job(&s, CACHE, &offline[2..]).assert_success().assert_stderr_has("is up to date");
    assert_eq!(blobs(), staged);
}

#[test]
#[ignore = "heavy: downloads a model from the hub"]
fn a_cache_and_a_folder_get_what_the_hubs_client_gets() {
    let (s, hf) = (Scratch::new(), need("hub").join("bin/hf"));
    let mut download = vec![hf.to_str().unwrap(), "download", MODEL];
    download.extend([
        "--include=*.json",
        "--include=*.txt",
        "--include=*.safetensors",
        "--exclude=*/*",
    ]);
    job(&s, "plain", &download).assert_success();
    let cached = || {
        s.sh(&format!(
            "find {CACHE} -name '.trainit*' -prune -o ! -type d -printf '%p %s %l\\n' | sort"
        ))
    };
    let before = cached();
    job(&s, CACHE, &["true"]).assert_success().assert_lacks("warning");
    assert_eq!(cached(), before);
    s.sh(&format!("diff -r plain {CACHE}/*/snapshots/*"));
}
