//! One line on standard error for each thing worth saying.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::atomic::{AtomicBool, Ordering};

use once_cell::sync::Lazy;
use parking_lot::RwLock;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::system::without_write_signals;

/// What follows from a failure is not worth a second line.
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// The filter in force. Its first use installs the subscriber, which is private to this library.
static FILTER: Lazy<RwLock<Targets>> = Lazy::new(|| {
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Lines));
    RwLock::new(Targets::new().with_default(Level::WARN))
});

struct Lines;

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if !FILTER.read().would_enable(event.metadata().target(), event.metadata().level()) {
            return;
        }
        let mut text = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| {
            let _ = write!(text, "{value:?}");
        });
        // One write, so that ranks do not interleave. A closed stream is not the job's problem.
        let line = format!("profile-agent: {}\n", text.replace(char::is_control, " "));
        let _ = without_write_signals(|| std::io::stderr().write_all(line.as_bytes()));
    }
}

/// Takes a `tracing` filter such as `debug` or `warn,profile_agent::device=debug`.
pub fn configure(filter: &str) -> Result<(), String> {
    let filter = if filter.eq_ignore_ascii_case("warning") { "warn" } else { filter };
    let targets: Targets =
        filter.parse().map_err(|error| format!("PROFILE_AGENT_LOG: {filter:?}: {error}"))?;
    // A misspelt level parses as a target, and must not silence the warnings.
    let default = targets.default_level().unwrap_or(Level::WARN.into());
    *FILTER.write() = targets.with_default(default);
    Ok(())
}

/// The one line with which the agent gives up.
pub fn failure(cause: &str) {
    Lazy::force(&FILTER);
    if !HAS_FAILED.swap(true, Ordering::Relaxed) {
        tracing::error!("{cause}; profiling is off, and the job goes on");
    }
}

/// The job starts the agent anew, and should hear if that fails too.
pub fn forget_failure() {
    HAS_FAILED.store(false, Ordering::Relaxed);
}
