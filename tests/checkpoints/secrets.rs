//! A URL that carries a signature.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::bucket_mock::{Mock, Reply};
use crate::site::Site;

#[test]
fn no_secret_of_the_url_reaches_a_log_the_record_or_the_bookkeeping() {
    let is_down = Arc::new(AtomicBool::new(false));
    let shared = is_down.clone();
    let mock = Mock::start(move |asked, _| {
        (shared.load(SeqCst) || !asked.target.contains("sig=hunter2")).then_some(Reply::HangUp)
    });
    let mut site = Site::new();
    site.url = Some("az://box/run?sv=1&sig=hunter2".into());
    site.set_env("AZURE_STORAGE_ACCOUNT", "lab");
    site.set_env("AZURE_STORAGE_ENDPOINT", &mock.url);
    site.set_env("HTTPS_PROXY", &mock.url);
    let options = "--log-level debug --record record --retry-timeout 1s";
    let mut ended = site.train("a b", options, &[1]);
    let job = site.start("c d", options);
    assert_eq!(job.resumes_from, "out/step-1");
    is_down.store(true, SeqCst);
    job.save(2);
    job.let_ranks_exit();
    ended.extend(job.ends_with(75, "cannot store"));
    for node in ended {
        node.assert_lacks("hunter2");
    }
    let objects = mock.bucket.objects.lock().unwrap();
    let bodies = Vec::from_iter(objects.values().flat_map(|object| object.body.clone()));
    fs::write(site.path("objects"), bodies).unwrap();
    assert_eq!(site.sh("grep -rl hunter2 a b c d objects || true"), "");
}
