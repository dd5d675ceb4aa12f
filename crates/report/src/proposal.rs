//! The next run to make, and the predictions behind it.

use profile_agent_core::units::{MIB, NS_PER_MS, format_bytes, format_ns};
use profile_agent_planner::proposal::{Candidate, Price, PricedSetting, Proposal};

use crate::plan::{Answer, summary, yes_or_no};
use crate::terminal::table;

/// The verdict, under a table of what was weighed.
pub fn show(proposal: &Proposal) -> String {
    let mut lines = Vec::from_iter(weighed(proposal).map(|table| table + "\n"));
    if proposal.partial {
        lines.push("Note: some pipeline stages have no capture, and may need more.".into());
    }
    let answer = proposal.best.as_ref().and_then(Candidate::priced).map(|priced| Answer {
        priced,
        original: proposal.original.as_ref(),
        limit_mib: proposal.memory_limit_mib,
        is_first_answer: proposal.first_answer,
    });
    if let Some(answer) = answer {
        let title = if proposal.next.is_some() { "Best so far" } else { "Best" };
        lines.push(format!("{title}: {}\n{}\n", answer.priced.flags, answer.text()));
    } else if let Some(best) = proposal.best.as_ref().filter(|_| proposal.next.is_some()) {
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
    if !proposal.missing_operators.is_empty() {
        let mut rows = table(&["operator", "tensors", "stage", "share of its time"], 2);
        for missing in &proposal.missing_operators {
            let share = format!("{:.0}%", 100.0 * missing.share);
            rows.add_row([missing.name.clone(), missing.shapes.clone(), missing.stage.to_string(), share]);
        }
        lines.push(format!(
            "The database lacks these rehearsed operators, which `tune --record-operators` measures on one device:\n{rows}"
        ));
    }
    if let Some(small) = proposal.next.as_ref().and_then(|next| next.cut_down.as_ref()) {
        lines.push(format!("Cut down to {} devices: {}", small.devices, small.trainer_flags.join(" ")));
    }
    lines.join("\n")
}

fn weighed(proposal: &Proposal) -> Option<String> {
    let mut settings: Vec<&PricedSetting> = Vec::new();
    for candidate in &proposal.candidates {
        if let Price::Setting(priced) = &candidate.price {
            settings.push(priced);
        }
    }
    if !settings.is_empty() {
        let mut tables = vec![settings_table(&settings)];
        tables.extend(shardings_table(&settings, &proposal.other_shardings));
        return Some(tables.join("\n\n"));
    }
    let shortlist = proposal.shortlist().into_iter();
    let shown: Vec<_> = shortlist.filter_map(|place| proposal.candidates[place].priced().cloned()).collect();
    (!shown.is_empty()).then(|| summary(&shown, proposal.original.as_ref()))
}

const SETTING_COLUMNS: [&str; 7] = ["mbs", "recompute", "step", "samples/s", "peak memory", "fits", "basis"];

fn settings_table(settings: &[&PricedSetting]) -> String {
    let mut rows = table(&SETTING_COLUMNS, 0);
    for setting in settings {
        rows.add_row(setting_cells(setting));
    }
    rows.to_string()
}

/// For each sharding, its fastest setting that fits, or else the one that needs least.
fn shardings_table(own: &[&PricedSetting], others: &[PricedSetting]) -> Option<String> {
    others.first()?;
    let memory_mib = |setting: &PricedSetting| setting.memory_mib.unwrap_or(0.0);
    let all: Vec<&PricedSetting> = own.iter().copied().chain(others).collect();
    let mut rows = table(&[&["shard size", "reshards"][..], &SETTING_COLUMNS].concat(), 0);
    for alike in all.chunk_by(|a, b| a.sharding == b.sharding) {
        let leanest = || alike.iter().copied().min_by(|a, b| memory_mib(a).total_cmp(&memory_mib(b)));
        let best = PricedSetting::fastest_fitting(alike.iter().copied()).or_else(leanest)?;
        let sharding = best.sharding.as_ref()?;
        let cells = [sharding.shard_size.to_string(), yes_or_no(sharding.reshards)];
        rows.add_row(cells.into_iter().chain(setting_cells(best)));
    }
    Some(format!("The best of each sharding, with the job's own first:\n{rows}"))
}

fn setting_cells(setting: &PricedSetting) -> [String; 7] {
    [
        setting.layout.mbs.to_string(),
        yes_or_no(setting.layout.recompute.is_whole()),
        setting.time_ms.map_or("-".into(), |ms| format_ns(ms * NS_PER_MS)),
        setting.samples_per_s.map_or("-".into(), |rate| format!("{rate:.1}")),
        setting.memory_mib.map_or("-".into(), |mib| format_bytes(mib * MIB)),
        yes_or_no(setting.fits),
        setting.basis.map_or("not timed".into(), |basis| basis.to_string()),
    ]
}
