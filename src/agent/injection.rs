//! Panics on request, so that tests can show that none reaches the job. A release build has none of it.

/// `PROFILE_AGENT_PANIC=site:n` panics when `site` is passed for the nth time, from 1.
#[cfg(debug_assertions)]
pub fn pass(site: &str) {
    use std::sync::atomic::{AtomicU64, Ordering};
    static PASSED: AtomicU64 = AtomicU64::new(0);
    let wanted = std::env::var("PROFILE_AGENT_PANIC").unwrap_or_default();
    if let Some((_, count)) = wanted.split_once(':').filter(|(name, _)| *name == site) {
        assert!(count.parse() != Ok(PASSED.fetch_add(1, Ordering::Relaxed) + 1), "injected at {site}");
    }
}

#[cfg(not(debug_assertions))]
#[inline(always)]
pub fn pass(_: &str) {}
