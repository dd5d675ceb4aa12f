//! The next run to make, and the predictions behind it.

use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::cost::blocks::Basis;
use profile_agent_planner::search::next::Proposal;

use crate::terminal::table;

pub fn show(proposal: &Proposal) -> String {
    let mut rows = table(&["mbs", "recompute", "step", "samples/s", "peak memory", "fits", "basis"], 0);
    for candidate in &proposal.candidates {
        let yes_or_no = |yes| if yes { "yes" } else { "no" }.to_owned();
        rows.add_row([
            candidate.layout.mbs.to_string(),
            yes_or_no(candidate.layout.recompute.is_whole()),
            candidate.time_ms.map_or("-".into(), |ms| format_ns(ms * NS_PER_MS)),
            candidate.samples_per_s.map_or("-".into(), |rate| format!("{rate:.1}")),
            candidate.memory_mib.map_or("-".into(), |mib| format_bytes(mib * MIB)),
            yes_or_no(candidate.fits),
            match candidate.basis {
                Some(Basis::Measured) => "measured",
                Some(Basis::Interpolated) => "interpolated",
                Some(Basis::Extrapolated) | None => "extrapolated",
            }
            .to_owned(),
        ]);
    }
    show_with((!proposal.candidates.is_empty()).then(|| rows.to_string()), proposal)
}

/// The verdict, under a table of what was weighed.
pub fn show_with(table: Option<String>, proposal: &Proposal) -> String {
    let mut lines = Vec::from_iter(table.map(|table| table + "\n"));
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
    lines.join("\n")
}
