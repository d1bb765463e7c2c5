//! trainit's own messages: `tracing` events, written to stderr.

use std::fmt::{Debug, Write as _};
use std::io::Write as _;

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata};

use super::console::{Stream, queue};
use super::lines::timestamp;

struct Config {
    level: Level,
    /// The host to name in each record, when records are JSON.
    json_host: Option<String>,
    /// Tells apart copies of trainit that share a terminal.
    speaker: Option<String>,
    queued: bool,
}

static CONFIG: Mutex<Config> =
    Mutex::new(Config { level: Level::INFO, json_host: None, speaker: None, queued: false });

pub fn install() {
    // Fails only on a second call, which would change nothing.
    let _ = tracing::subscriber::set_global_default(Messages);
}

pub fn set_level(level: Level) {
    CONFIG.lock().level = level;
}

pub fn write_json(host: &str) {
    CONFIG.lock().json_host = Some(host.to_owned());
}

pub fn speak_as(speaker: String) {
    CONFIG.lock().speaker = Some(speaker);
}

/// From now on a message never blocks. The process must await `logs::flush` before it exits.
pub fn queue_from_now_on() {
    CONFIG.lock().queued = true;
}

impl Config {
    fn render(&self, level: Level, message: &str) -> String {
        let severity = match level {
            Level::ERROR => "error",
            Level::WARN => "warning",
            Level::INFO => "info",
            _ => "debug",
        };
        if let Some(host) = &self.json_host {
            let record = serde_json::json!({
                "time": timestamp(), "host": host, "process": "trainit",
                "level": severity, "message": message,
            });
            return format!("{record}\n");
        }
        let speaker = self.speaker.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        match level {
            Level::INFO => format!("trainit{speaker}: {message}\n"),
            _ => format!("trainit{speaker}: {severity}: {message}\n"),
        }
    }
}

struct Messages;

impl tracing::Subscriber for Messages {
    /// Libraries stay silent: their events may hold signed links or credentials.
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        let ours = metadata.is_event() && metadata.target().starts_with(env!("CARGO_CRATE_NAME"));
        if ours { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= CONFIG.lock().level
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        let message = crate::base::secret::redact_withheld(&message);
        let config = CONFIG.lock();
        let line = config.render(*event.metadata().level(), &message);
        if config.queued {
            queue(Stream::Stderr).push_without_waiting(line.as_bytes());
        } else {
            drop(config);
            // With stderr gone there is nowhere to complain.
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
