//! `trainit fetch`: stage one source and exit.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio_util::sync::CancellationToken;

use super::request::{Request, Shard, Stager, Unpack, UnsafeEntries};
use super::stage;
use super::store::hub;
use super::transfer::{Engine, LimitSettings, limits};
use crate::base::error::{Context, Result};
use crate::os::host::Facts;

/// How long a stopped fetch may take to end its child processes and clear the progress bar.
const WIND_DOWN: Duration = Duration::from_millis(300);

#[derive(Debug, Clone, clap::Args)]
pub struct Args {
    /// A file or folder: a path, or hdfs://, s3://, gs://, az://, hf://, http(s):// or git+URL@ref
    pub source: String,
    /// The folder to put it in
    pub dest: PathBuf,
    /// Which archives to unpack
    #[arg(long, value_enum, default_value_t, env = "TRAINIT_UNPACK")]
    pub unpack: Unpack,
    /// The digest that the file must have
    #[arg(long, value_name = "HEX")]
    pub sha256: Option<String>,
    /// Fetch only this share of a folder, counting from 0
    #[arg(long, value_name = "INDEX/COUNT", value_parser = parse_shard)]
    pub shard: Option<Shard>,
    /// Let its files replace those of other sources in DEST, and of its own earlier archives
    #[arg(long)]
    pub overlay: bool,
    /// What to do with devices, and with names and links that lead out of DEST
    #[arg(long, value_enum, default_value_t, env = "TRAINIT_UNSAFE_ENTRIES")]
    pub unsafe_entries: UnsafeEntries,
    /// Do not wait for the disk; the data is then trusted only until the next boot
    #[arg(long)]
    pub no_flush: bool,
    /// The most entries that archives may unpack to [default: 50000000]
    #[arg(long, value_name = "N", env = limits::MAX_ENTRIES)]
    pub max_entries: Option<String>,
    /// The most that archives may unpack to [default: 16TiB]
    #[arg(long, value_name = "SIZE", env = limits::MAX_UNPACKED_SIZE)]
    pub max_unpacked_size: Option<String>,
    /// Replace a connection that is silent for this long [default: 30s]
    #[arg(long, value_name = "DURATION", env = limits::IDLE_TIMEOUT)]
    pub idle_timeout: Option<String>,
    /// Give up after retrying for this long without progress [default: 3m]
    #[arg(long, value_name = "DURATION", env = limits::RETRY_TIMEOUT)]
    pub retry_timeout: Option<String>,
    /// The most requests under way at once [default: 32, or up to 64 for large files]
    #[arg(long, value_name = "N", env = limits::CONNECTIONS)]
    pub connections: Option<String>,
}

fn parse_shard(text: &str) -> Result<Shard, &'static str> {
    let numbers = text.split_once('/').and_then(|(index, count)| {
        Some(Shard { index: index.trim().parse().ok()?, count: count.trim().parse().ok()? })
    });
    numbers.filter(|shard| shard.index < shard.count).ok_or("expected, for example, 0/4 to 3/4")
}

/// Returns the exit code: zero, or 128 plus the signal that stopped it.
/// Signals may be blocked on entry.
pub fn run(args: Args, facts: &Facts) -> Result<u8> {
    let cancel = CancellationToken::new();
    let stopped = cancel_on_signal(cancel.clone())?;
    let requests = hub::placed(&[args.into()], facts)?;
    let result = Engine::new(facts, LimitSettings::default())
        .run(cancel, |session| stage::run(session, &requests, None));
    match stopped.load(SeqCst) {
        0 => result.map(|_| 0),
        code => Ok(code),
    }
}

fn cancel_on_signal(cancel: CancellationToken) -> Result<Arc<AtomicU8>> {
    let mut signals =
        Signals::new([SIGTERM, SIGINT, SIGHUP]).or_infrastructure("cannot handle signals")?;
    nix::sys::signal::SigSet::empty()
        .thread_set_mask()
        .or_infrastructure("cannot handle signals")?;
    let stopped = Arc::new(AtomicU8::new(0));
    let code = stopped.clone();
    let watch = move || {
        if let Some(signal) = signals.forever().next() {
            code.store(128 + signal as u8, SeqCst);
            cancel.cancel();
            // Staging is safe to abandon at any point, even in a call that does not return.
            std::thread::sleep(WIND_DOWN);
            signal_hook::low_level::exit(128 + signal);
        }
    };
    std::thread::Builder::new().spawn(watch).or_infrastructure("cannot start a thread")?;
    Ok(stopped)
}

impl From<Args> for Request {
    fn from(args: Args) -> Self {
        let limits = [
            (limits::MAX_ENTRIES, args.max_entries),
            (limits::MAX_UNPACKED_SIZE, args.max_unpacked_size),
            (limits::IDLE_TIMEOUT, args.idle_timeout),
            (limits::RETRY_TIMEOUT, args.retry_timeout),
            (limits::CONNECTIONS, args.connections),
        ];
        let env = limits.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        Self {
            source: args.source,
            overlay: args.overlay,
            dest: args.dest,
            unpack: args.unpack,
            sha256: args.sha256,
            shard: args.shard,
            env: env.collect(),
            unsafe_entries: args.unsafe_entries,
            flush: !args.no_flush,
            claims_for_good: true,
            stager: Stager::Fetch,
        }
    }
}
