//! Where a rank's step goes and who holds its memory, for the terminal.

use profile_agent_core::capture::EvidenceKind;
use profile_agent_core::profile::timeline::{Breakdown, StepView};
use profile_agent_core::profile::{Holdings, RankProfile, Run};
use profile_agent_core::units::{format_bytes, format_ns};

use crate::advice;
use crate::terminal::{printable, table};

pub struct StepSummary {
    parts: Option<Breakdown>,
    holdings: Option<Holdings>,
}

impl StepSummary {
    pub fn of(rank: &RankProfile) -> Self {
        let capture = rank.calls().ok();
        let has_blocks = rank.blocks().any(|block| block.forward.calls > 0);
        let typical = capture.as_ref().and_then(StepView::typical).filter(|_| has_blocks);
        Self {
            parts: typical.map(|view| view.breakdown()).filter(|parts| parts.total() > 0.0),
            holdings: capture.as_ref().and_then(Holdings::of),
        }
    }

    /// What to do first: about a failure, else about the step's time.
    pub fn lead(&self, run: &Run, rank: &RankProfile) -> Option<String> {
        if rank.out_of_memory.is_none() {
            return advice::largest_avoidable(self.parts.as_ref()?, rank);
        }
        let sentences = advice::after_failure(run, rank, self.holdings.as_ref()).join(" ");
        Some(printable(format!("Rank {} ran out of memory. {sentences}", rank.header.rank).trim_end()))
    }

    pub fn time_table(&self) -> Option<String> {
        let parts = self.parts?;
        let mut rows = table(&["part of a module step", "time", "share"], 1);
        for (name, ns) in parts.parts().into_iter().filter(|(_, ns)| *ns > 0.0) {
            let name = match name {
                "data" => "waiting for data",
                "pipeline" => "waiting for the pipeline",
                "other" => "the rest",
                plain => plain,
            };
            rows.add_row([name.to_owned(), format_ns(ns), percent(ns / parts.total())]);
        }
        Some(rows.to_string())
    }

    pub fn memory_table(&self) -> Option<String> {
        let holdings = self.holdings.as_ref()?;
        let free = holdings.reserved_free_bytes.filter(|bytes| *bytes > 0);
        let total = holdings.allocated_bytes.saturating_add(free.unwrap_or(0)).max(1);
        let title = printable(&format!("memory {}", holdings.place));
        let mut rows = table(&[title.as_str(), "size", "share"], 1);
        let held = holdings.holders.iter().map(|holder| (holder.kind.name(), holder.bytes));
        for (name, bytes) in held.chain(free.map(|bytes| ("reserved but free".to_owned(), bytes))) {
            rows.add_row([name, format_bytes(bytes as f64), percent(bytes as f64 / total as f64)]);
        }
        Some(rows.to_string())
    }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// The tokens that one device gets through in a second. Where lengths vary, those of the module steps stand for all.
pub fn tokens_per_device_per_s(run: &Run, step_ns: f64) -> Option<f64> {
    let (rank, layout) = (run.representative_rank(), run.layout());
    let varying = rank.tokens().filter(|(tokens, _)| tokens.shortest < tokens.longest);
    let a_step = match varying {
        Some((tokens, steps)) => {
            tokens.count as f64 / steps as f64 * f64::from(layout.dp) * f64::from(layout.cp)
        }
        None => samples_a_step(run)? * f64::from(run.model().seq_length?),
    };
    (step_ns > 0.0).then(|| a_step * 1e9 / step_ns / f64::from(run.world_size()))
}

pub fn samples_a_step(run: &Run) -> Option<f64> {
    let (rank, layout) = (run.representative_rank(), run.layout());
    let counted = || Some(f64::from(rank.micro_batches?) * f64::from(layout.mbs) * f64::from(layout.dp));
    // A rank that plays alone cuts its steps short.
    let stated = rank.job.global_batch_size.filter(|_| rank.header.evidence == EvidenceKind::Trial);
    stated.map(f64::from).or_else(counted).filter(|samples| *samples > 0.0)
}

/// Such as `Batch: 2 micro-batches a step, 1200 tokens a second on each device.`
pub fn batch(run: &Run) -> Option<String> {
    let rank = run.representative_rank();
    let played = rank.micro_batches?;
    let mut line = match played {
        1 => "Batch: 1 micro-batch a step".to_owned(),
        count => format!("Batch: {count} micro-batches a step"),
    };
    if let Some(whole) = run.micro_batches_of_job().filter(|whole| *whole > played) {
        line += &format!(" (the whole job's step has {whole})");
    }
    if let Some(rate) = rank.best_step_ns().and_then(|ns| tokens_per_device_per_s(run, ns)) {
        line += &format!(", {rate:.0} tokens a second on each device");
    }
    if let Some((tokens, _)) = rank.tokens().filter(|(tokens, _)| tokens.shortest < tokens.longest) {
        line += &format!(
            ". Sequences vary from {} to {} tokens, and so do time and memory",
            tokens.shortest, tokens.longest
        );
    }
    Some(line + ".")
}

/// Such as `Host: the device waits for it for about 3% of a timed step.`
pub fn host(rank: &RankProfile) -> Option<String> {
    let (share, _) = advice::host_wait(rank)?;
    Some(format!("Host: the device waits for it for about {} of a timed step.", percent(share)))
}
