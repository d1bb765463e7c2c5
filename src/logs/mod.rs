//! Everything that reaches stdout and stderr: the ranks' output and trainit's own messages.

mod console;
mod lines;
pub mod messages;
mod pump;

pub use self::console::{Patience, flush, set_patience};
pub use self::lines::Style;
pub use self::pump::{Activity, Observer, Pump, Tail};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

fn timestamp() -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string()
}
