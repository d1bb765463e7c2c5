//! What happened in one job, in order, and the first thing that went wrong.

use std::fmt::Display;
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

/// The error says which promise was broken.
pub type Checked<T = ()> = Result<T, String>;

pub struct Diary {
    began: Instant,
    text: Mutex<String>,
    fault: OnceLock<String>,
}

impl Diary {
    pub fn new() -> Self {
        Self { began: Instant::now(), text: Mutex::default(), fault: OnceLock::new() }
    }

    pub fn note(&self, what: impl Display) {
        let line = format!("{:7.3} {what}\n", self.began.elapsed().as_secs_f32());
        self.text.lock().unwrap().push_str(&line);
    }

    pub fn fail(&self, fault: String) {
        self.note(format!("FAULT: {fault}"));
        self.fault.get_or_init(|| fault);
    }

    pub fn so_far(&self) -> Checked {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    pub fn text(&self) -> String {
        self.text.lock().unwrap().clone()
    }
}
