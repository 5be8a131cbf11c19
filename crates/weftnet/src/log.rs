//! Prints the core's log on standard error, if `WEFTNET_LOG` names a level. No event has a secret, metadata or a message in it.

use std::sync::Once;

use tracing::level_filters::LevelFilter;

/// A program that has a `tracing` subscriber of its own keeps it.
pub fn print_if_asked() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let Some(level) = std::env::var("WEFTNET_LOG").ok().filter(|level| !level.is_empty()) else { return };
        let parsed = level.trim().parse::<LevelFilter>();
        let printer = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
        printer.with_max_level(*parsed.as_ref().unwrap_or(&LevelFilter::WARN)).try_init().ok();
        if parsed.is_err() {
            tracing::warn!("WEFTNET_LOG must be off, error, warn, info or debug, not {level:?}");
        }
    });
}
