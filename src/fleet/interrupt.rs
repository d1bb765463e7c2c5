//! Ctrl-C on the operator's machine. It ends the command at once, after undoing what a dead
//! process would leave behind, unless a running job has asked to be told instead.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::base::error::{Context, Result};
use crate::base::outcome::Exit;

/// Returns whether it dealt with the signal, so that the command goes on. The newest runs first.
type Action = Box<dyn Fn(u8) -> bool + Send>;

static ACTIONS: Mutex<BTreeMap<u64, Action>> = Mutex::new(BTreeMap::new());

/// The action holds until this is dropped.
#[must_use]
pub struct Registered(u64);

pub fn watch() -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM]).or_infrastructure("cannot handle signals")?;
    std::thread::spawn(move || {
        for signal in signals.forever().map(|signal| signal as u8) {
            // Held to the end, so that nothing new is started and no pid is reaped and reused.
            let actions = ACTIONS.lock();
            if !actions.values().rev().any(|action| action(signal)) {
                std::process::exit(Exit::Signal(signal).code().into());
            }
        }
    });
    Ok(())
}

pub fn undo(action: impl Fn() + Send + 'static) -> Registered {
    divert(move |_| {
        action();
        false
    })
}

pub fn divert(action: impl Fn(u8) -> bool + Send + 'static) -> Registered {
    let mut actions = ACTIONS.lock();
    let key = actions.last_key_value().map_or(0, |(last, _)| last + 1);
    actions.insert(key, Box::new(action));
    Registered(key)
}

impl Drop for Registered {
    fn drop(&mut self) {
        ACTIONS.lock().remove(&self.0);
    }
}
