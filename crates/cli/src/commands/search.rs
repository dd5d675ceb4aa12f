//! `search`: the fastest layouts that fit.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use profile_agent_core::job::{Dimension, Layout};
use profile_agent_planner::Planner;
use profile_agent_planner::cost::{Estimate, Refusal};
use profile_agent_planner::search::{Allowed, SearchOutcome, Space};
use profile_agent_report::{self as report, html};

use super::view::ResultView;
use crate::output::{self, printable};
use crate::plan::{self, Bounds, Gathered, Request, ResultsDocument};
use crate::screen::{Checks, Screener};

const EXAMPLE: &str = "Examples:
  profile-agent search out --nodes 4 --devices-per-node 8 --global-batch-size 256
  profile-agent search out --script train.sh --tp 2-8 --cp 1 --why tp=8,pp=1 -o results
  profile-agent search --script train.sh --device 910b2 --rehearse 3 -o results
  profile-agent search --script train.sh --device 910b2 --seq-length 4k-128k
  profile-agent search --model config.json --device a3 --global-batch-size 1024 --nodes 1-16";

#[derive(Args)]
#[command(after_help = EXAMPLE)]
pub struct SearchOptions {
    #[command(flatten)]
    request: Request,
    #[command(flatten)]
    bounds: Bounds,
    #[command(flatten, next_help_heading = "Output")]
    wanted: Wanted,
}

#[derive(Args, Default)]
pub struct Wanted {
    /// How many results to show.
    #[arg(long, value_name = "N|all", default_value = "10", value_parser = top)]
    pub top: usize,
    /// Rehearse until this many of the best results are known to start and fit. It needs the trainer, and no device.
    #[arg(long, value_name = "N", requires = "script", default_value_t = 0, hide_default_value = true)]
    pub rehearse: usize,
    /// Write a result folder here, with every result and the ten best as launch scripts.
    #[arg(short, long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Write the plan as one HTML page, which -o also leaves in its folder.
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Say why layouts with these values lost or do not fit, as in tp=8,pp=1.
    #[arg(long, value_name = "NAME=VALUE,...", value_parser = question)]
    pub why: Vec<WhyQuestion>,
    #[command(flatten)]
    pub view: ResultView,
}

fn top(text: &str) -> Result<usize, &'static str> {
    let count = if text.eq_ignore_ascii_case("all") { Some(usize::MAX) } else { text.parse().ok() };
    count.filter(|&count| count > 0).ok_or("write a number above 0, or all")
}

/// Some dimensions of a layout, pinned.
#[derive(Clone)]
pub struct WhyQuestion {
    text: String,
    space: Space,
    plainest: Layout,
}

fn question(text: &str) -> Result<WhyQuestion, String> {
    let (mut space, mut layout) = (Space::default(), Layout::default());
    for pair in text.split([',', ' ']).filter(|pair| !pair.is_empty()) {
        let pinned = pair.split_once('=').and_then(|(name, value)| Some((name, value.parse::<u32>().ok()?)));
        let (name, value) = pinned.ok_or_else(|| format!("{pair:?} is not NAME=NUMBER"))?;
        let dimension = Dimension::named(name)
            .ok_or_else(|| format!("{name:?} is none of the bounds that `search --help` lists"))?;
        space = space.with(dimension, Allowed::only(value));
        layout.set(dimension, value);
    }
    Ok(WhyQuestion { text: text.to_owned(), space, plainest: layout })
}

pub fn run(SearchOptions { mut request, bounds, wanted }: SearchOptions) -> Result<ExitCode> {
    if wanted.rehearse > 0 {
        request.inputs = request.inputs.in_this_environment();
    }
    let mut space = bounds.space();
    space.is_exhaustive |= wanted.top == usize::MAX;
    search(&request, &space, &wanted)
}

pub fn search(request: &Request, space: &Space, wanted: &Wanted) -> Result<ExitCode> {
    let (Gathered { problem, script }, sweep) =
        plan::gather_swept(request, |planner| best_or_closest(planner, space))?;
    let mut checks = Checks::default();
    let mut planner = match script.as_ref().filter(|_| wanted.rehearse > 0) {
        Some(script) => {
            let plan = |checks: &Checks| {
                let mut problem = problem.clone();
                checks.teach(&mut problem);
                Ok(Planner::new(problem))
            };
            Screener::new(script, None, true)?.settle(&mut checks, space, wanted.rehearse, &plan)?
        }
        None => Planner::new(problem),
    };
    planner.problem.notes.iter().for_each(|note| output::note(printable(&note.to_string())));
    let writes_files = wanted.output.is_some() || wanted.html.is_some();
    let outcome = planner.search(space, if writes_files { usize::MAX } else { wanted.top })?;
    let best = outcome.results.first().map(|found| planner.estimate(&found.layout)).transpose()?;
    let remarks = planner.remarks(space, best.as_ref())?;
    remarks.iter().for_each(|note| output::note(printable(&note.to_string())));
    planner.problem.notes.extend(remarks);
    let mut answer = SearchAnswer::new(&planner, &outcome, wanted)?;
    answer.document.sweep = sweep;
    answer.document.rehearsals = checks.all.iter().map(serde_json::to_value).collect::<Result<_, _>>()?;
    if let Some(best) = answer.estimates.first() {
        answer.document.add_trainer_flags(&planner, request, &best.layout);
    }

    if writes_files {
        let mut overview = planner.overview(space, &outcome.results, None, &[])?;
        overview.sweep.clone_from(&answer.document.sweep);
        overview.trainer_flags.clone_from(&answer.document.trainer_flags);
        let page = report::plan::page(&overview, &[])?;
        if let Some(path) = &wanted.html {
            html::save(path, &page)?;
        }
        if let Some(parent) = &wanted.output {
            let log = output::unstyled(&answer.text(wanted.view));
            let (script, is_whole) = (script.as_ref(), request.has_only_a_model());
            let (folder, notes) =
                plan::write_results(&planner, script, is_whole, &outcome.results, parent, &log)?;
            html::save(&folder.join(html::FILE_NAME), &page)?;
            notes.iter().for_each(|note| output::note(printable(note)));
            output::note(format_args!("wrote {}", folder.display()));
            answer.document.folder = Some(folder.display().to_string());
        }
    }
    if !wanted.view.json {
        output::print(answer.text(wanted.view))?;
        return Ok(ExitCode::SUCCESS);
    }
    match answer.estimates.first() {
        Some(best) if script.is_some() => {
            let effects = planner.effects_on_training(&best.layout);
            effects.iter().for_each(|note| output::note(printable(&note.to_string())));
            answer.document.notes.extend(effects);
        }
        Some(_) => {}
        None => output::note(&answer.verdict),
    }
    output::print_json(&answer.document.for_json(|result| result.fits))?;
    Ok(ExitCode::SUCCESS)
}

/// What a point of a sweep shows.
fn best_or_closest(planner: &Planner, space: &Space) -> Result<Estimate, Refusal> {
    let outcome = planner.search(space, 1)?;
    let none = || {
        Refusal::Unknown("no layout divides both the devices and the global batch, within the rules".into())
    };
    planner.estimate(&outcome.results.first().or(outcome.closest.as_ref()).ok_or_else(none)?.layout)
}

/// What a search shows.
struct SearchAnswer {
    /// Those of the document's results.
    estimates: Vec<Estimate>,
    document: ResultsDocument,
    /// The best layout, or why there is none.
    verdict: String,
}

impl SearchAnswer {
    fn new(planner: &Planner, outcome: &SearchOutcome, wanted: &Wanted) -> Result<Self> {
        let limit_bytes = planner.problem.limit_bytes;
        let baseline = planner.baseline();
        let priced = |estimate: &Estimate| wanted.view.priced(&baseline, estimate);
        let mut estimates = Vec::new();
        for found in outcome.results.iter().take(wanted.top) {
            estimates.push(planner.estimate(&found.layout)?);
        }
        let original = baseline.own().map(priced);
        let mut document = ResultsDocument::new(planner, estimates.iter().map(priced).collect(), original);
        let closest = outcome.closest.as_ref().map(|found| planner.estimate(&found.layout)).transpose()?;
        document.closest = closest.as_ref().map(priced);
        for question in &wanted.why {
            let explanation = planner.explain(&question.space, &question.plainest)?;
            let sentence = report::plan::explanation(&explanation, estimates.first(), limit_bytes);
            document.why.push(format!("{}: {sentence}", question.text));
        }
        let verdict = match document.results.first() {
            Some(best) => format!("Best: {}", best.flags),
            None => report::plan::nothing_fits(closest.as_ref(), limit_bytes),
        };
        Ok(Self { estimates, document, verdict })
    }

    fn text(&self, view: ResultView) -> String {
        let document = &self.document;
        let mut parts = Vec::from_iter(document.table(true));
        if view.detail {
            for (number, estimate) in (1..).zip(&self.estimates) {
                parts.push(format!("#{number}: {}", report::plan::details(estimate)));
            }
        }
        parts.push(match document.results.first() {
            Some(best) => format!("{}\n{}", self.verdict, document.facts(best)),
            None => self.verdict.clone(),
        });
        // A sweep has no table of these results to point to.
        parts
            .extend(report::plan::without_converting(&document.results).filter(|_| document.sweep.is_none()));
        parts.extend_from_slice(&document.why);
        parts.join("\n\n")
    }
}
