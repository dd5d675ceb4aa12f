//! A run as a spreadsheet: one row for each module of each rank. An empty cell is unknown.

use std::io::{self, Write};

use profile_agent_core::capture::TensorShape;
use profile_agent_core::io::printable_lines;
use profile_agent_core::profile::{ModuleProfile, Run};

use super::json::ModuleFigures;

type Cell = fn(&ModuleFigures<'_>, &ModuleProfile) -> Option<String>;

fn shown(value: Option<impl ToString>) -> Option<String> {
    value.map(|value| value.to_string())
}

const COLUMNS: [(&str, Cell); 19] = [
    ("module", |_, module| shown(Some(as_text(&module.info.path)))),
    ("class", |figures, _| shown(Some(as_text(figures.class)))),
    ("kind", |figures, _| shown(Some(figures.kind.name()))),
    ("calls", |figures, _| shown(Some(figures.calls))),
    ("forward_ms", |figures, _| shown(Some(figures.forward_ms?.median))),
    ("forward_min_ms", |figures, _| shown(Some(figures.forward_ms?.min))),
    ("forward_max_ms", |figures, _| shown(Some(figures.forward_ms?.max))),
    ("backward_ms", |figures, _| shown(Some(figures.backward_ms?.median))),
    ("backward_min_ms", |figures, _| shown(Some(figures.backward_ms?.min))),
    ("backward_max_ms", |figures, _| shown(Some(figures.backward_ms?.max))),
    ("recompute_calls", |figures, _| shown(Some(figures.recompute_calls))),
    ("recompute_ms", |figures, _| shown(Some(figures.recompute_ms?.median))),
    ("activation_bytes", |figures, _| shown(figures.activation_bytes)),
    ("peak_bytes", |figures, _| shown(figures.peak_bytes)),
    ("parameter_bytes", |figures, _| shown(figures.parameter_bytes)),
    ("max_activation_bytes", |figures, _| shown(figures.max_activation_bytes)),
    ("max_peak_bytes", |figures, _| shown(figures.max_peak_bytes)),
    ("input_shapes", |_, module| {
        shown(Some(as_text(&TensorShape::list(module.info.input_shapes.as_ref()?))))
    }),
    ("output_shapes", |_, module| {
        shown(Some(as_text(&TensorShape::list(module.info.output_shapes.as_ref()?))))
    }),
];

pub fn write(run: &Run, out: &mut dyn Write) -> io::Result<()> {
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(["rank"].into_iter().chain(COLUMNS.map(|(name, _)| name)))?;
    for rank in &run.ranks {
        for module in rank.blocks() {
            let figures = ModuleFigures::new(module);
            let cells = COLUMNS.iter().map(|(_, cell)| cell(&figures, module).unwrap_or_default());
            table.write_record([rank.header.rank.to_string()].into_iter().chain(cells))?;
        }
    }
    out.write_all(&table.into_inner().map_err(csv::IntoInnerError::into_error)?)
}

/// A spreadsheet would run text that starts like a formula, and a terminal would obey an escape in it.
fn as_text(text: &str) -> String {
    let is_formula = text.starts_with('\t') || text.trim_start().starts_with(['=', '+', '-', '@']);
    let prefix = if is_formula { "'" } else { "" };
    format!("{prefix}{}", printable_lines(text))
}
