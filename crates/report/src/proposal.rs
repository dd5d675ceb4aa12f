//! The next run to make, and the predictions behind it.

use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::PricedLayout;
use profile_agent_planner::cost::Basis;
use profile_agent_planner::proposal::{Price, PricedSetting, Proposal};

use crate::plan::{summary, yes_or_no};
use crate::terminal::table;

/// The fastest layouts that are shown. The next run and the fastest that was timed are shown beside them.
const LAYOUTS_SHOWN: usize = 8;

/// The verdict, under a table of what was weighed.
pub fn show(proposal: &Proposal) -> String {
    let mut lines = Vec::from_iter(weighed(proposal).map(|table| table + "\n"));
    if proposal.partial {
        lines.push("Note: some pipeline stages have no capture, and may need more.".into());
    }
    if let Some(best) = proposal.best.as_ref().filter(|_| proposal.next.is_some()) {
        lines.push(format!("Best so far: {}.", best.describe()));
    }
    lines.push(format!("Proposal: {}.", proposal.summary));
    let chosen = proposal.next.as_ref().or(proposal.best.as_ref());
    if let Some(chosen) = chosen.filter(|chosen| !chosen.trainer_flags.is_empty()) {
        lines.push(format!("For the trainer: {}", chosen.trainer_flags.join(" ")));
    }
    if !proposal.re_profile.is_empty() {
        lines.push("To fill the operator database, record the operators of:".into());
    }
    for run in &proposal.re_profile {
        lines.push(format!("  {}: {}", run.describe(), run.reason.as_deref().unwrap_or_default()));
    }
    if let Some(small) = proposal.next.as_ref().and_then(|next| next.cut_down.as_ref()) {
        lines.push(format!("Cut down to {} devices: {}", small.devices, small.trainer_flags.join(" ")));
    }
    lines.join("\n")
}

fn weighed(proposal: &Proposal) -> Option<String> {
    let mut layouts: Vec<&PricedLayout> = Vec::new();
    let mut settings: Vec<&PricedSetting> = Vec::new();
    for candidate in &proposal.candidates {
        match &candidate.price {
            Price::Layout(priced) if priced.fits => layouts.push(priced),
            Price::Layout(_) => {}
            Price::Setting(priced) => settings.push(priced),
        }
    }
    if !settings.is_empty() {
        return Some(settings_table(&settings));
    }
    let fastest_timed = layouts.iter().position(|priced| priced.is_measured());
    let next = proposal.next.as_ref().map(|next| next.layout());
    let mut shown = Vec::new();
    for (place, priced) in layouts.into_iter().enumerate() {
        if place < LAYOUTS_SHOWN || Some(place) == fastest_timed || Some(&priced.layout) == next {
            shown.push(priced.clone());
        }
    }
    (!shown.is_empty()).then(|| summary(&shown, None))
}

fn settings_table(settings: &[&PricedSetting]) -> String {
    let mut rows = table(&["mbs", "recompute", "step", "samples/s", "peak memory", "fits", "basis"], 0);
    for setting in settings {
        rows.add_row([
            setting.layout.mbs.to_string(),
            yes_or_no(setting.layout.recompute.is_whole()),
            setting.time_ms.map_or("-".into(), |ms| format_ns(ms * NS_PER_MS)),
            setting.samples_per_s.map_or("-".into(), |rate| format!("{rate:.1}")),
            setting.memory_mib.map_or("-".into(), |mib| format_bytes(mib * MIB)),
            yes_or_no(setting.fits),
            setting.basis.unwrap_or(Basis::Extrapolated).to_string(),
        ]);
    }
    rows.to_string()
}
