//! What `search -o` leaves: every result, and the best as launch scripts.

use std::path::{Path, PathBuf};

use anyhow::Result;
use profile_agent_core::io::DATA_MODE;
use profile_agent_core::trainers::flag;
use profile_agent_formats::tinker::ResultFolder;
use profile_agent_planner::search::Found;
use profile_agent_planner::{CostModelKind, Planner};
use profile_agent_script::{ApplyOptions, Script, fragment, layout_fragment, settled_flags};

const SCRIPTS: usize = 10;

/// Returns the new folder, and what the user should know about the scripts in it.
pub fn write_results(
    planner: &Planner,
    script: Option<&Script>,
    has_only_a_model: bool,
    results: &[Found],
    parent: &Path,
    log: &str,
) -> Result<(PathBuf, Vec<String>)> {
    let problem = &planner.problem;
    let (workload, like_tinker) = (&problem.workload, problem.cost_model == CostModelKind::Tinker);
    let folder = ResultFolder::create(parent, &problem.label, workload)?;
    let estimates = || results.iter().map(|found| Ok(planner.estimate(&found.layout)?));
    folder.write_table(estimates(), !like_tinker)?;
    let options = ApplyOptions {
        global_batch_size: Some(workload.global_batch_size),
        // Tinker's scripts keep their own length, whatever was profiled.
        seq_length: workload.model.seq_length.filter(|_| !like_tinker),
        devices: Some(workload.cluster.devices),
        // Without a script, the estimates count on the overlap that Tinker's flags ask for.
        like_tinker: like_tinker || (script.is_none() && workload.arguments.has(flag::OVERLAP_GRAD_REDUCE)),
        ..ApplyOptions::default()
    };
    // Each note, with the ranks that it is about.
    let mut notes: Vec<(String, Vec<String>)> = Vec::new();
    for (rank, estimate) in (1..=SCRIPTS).zip(estimates()) {
        let estimate = estimate?;
        let flags =
            || layout_fragment(&estimate.layout, workload.model.num_layers, &options).map(String::into_bytes);
        let rewrite = |script: &Script| script.relocated(script.apply(&estimate.layout, &options)?);
        let (content, mode, said) = match script.map(|script| (script, rewrite(script))) {
            Some((script, Ok(rewrite))) => (rewrite.bytes, script.mode(), rewrite.notes),
            Some((_, Err(refusal))) => {
                (flags()?, DATA_MODE, vec![format!("only the flags are written: {refusal:#}")])
            }
            None if has_only_a_model => {
                let whole = settled_flags(&planner.settle(&estimate.layout)?);
                (fragment(&whole).into_bytes(), DATA_MODE, Vec::new())
            }
            None => (flags()?, DATA_MODE, Vec::new()),
        };
        folder.write_script(rank, &estimate, &content, mode)?;
        for note in said {
            match notes.iter_mut().find(|(known, _)| *known == note) {
                Some((_, ranks)) => ranks.push(rank.to_string()),
                None => notes.push((note, vec![rank.to_string()])),
            }
        }
    }
    let notes: Vec<_> =
        notes.into_iter().map(|(note, ranks)| format!("rank {}: {note}", ranks.join(", "))).collect();
    let mut lines: Vec<String> = problem.notes.iter().map(ToString::to_string).collect();
    lines.push(log.to_owned());
    lines.extend_from_slice(&notes);
    Ok((folder.finish(&(lines.join("\n") + "\n"), problem.limit_bytes)?, notes))
}
