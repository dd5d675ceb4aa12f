//! The Ascend profiler's `kernel_details.csv`, and `msprof`'s `op_summary`, which names three columns
//! otherwise.

use std::path::Path;

use profile_agent_core::io::{Column, InputError, Row, Table};

use super::files::{MAX_DURATION_US, Profile};
use super::{Operator, Tensor};

const SHAPES_HINT: &str = "profile with record_shapes=True and profiler_level Level1 or higher";

pub fn parse(path: &Path, text: &str, needs_times: bool) -> Result<Profile, InputError> {
    let table = Table::parse_by(path, text, |cells| {
        let is_known = |cell: &&str| {
            let cell = cell.to_lowercase();
            cell.len() < 30 && ["type", "shapes", "duration", "core"].iter().any(|word| cell.contains(word))
        };
        cells.iter().filter(is_known).count()
    })?;
    let either = |name, other| table.column(other).map_or_else(|| table.require(name), Ok);
    let kind = either("Type", "OP Type")?;
    let core = either("Accelerator Core", "Task Type").ok();
    let duration = needs_times.then(|| either("Duration(us)", "Task Duration(us)")).transpose()?;
    let input_shapes = table
        .require("Input Shapes")
        .map_err(|error| InputError { cause: format!("{}: {SHAPES_HINT}", error.cause), ..error })?;
    let (input_types, output_types) = (table.column("Input Data Types"), table.column("Output Data Types"));
    let output_shapes = table.column("Output Shapes");

    let mut profile = Profile { device: "Ascend".into(), calls: Vec::new() };
    for row in table.rows() {
        if row.text(kind).is_empty() {
            return Err(row.error_in(kind, "empty, but must be an operator's type"));
        }
        let core = core.filter(|&core| !row.is_unknown(core)).map_or("", |core| row.text(core));
        let operator = Operator {
            kind: row.text(kind).into(),
            core: core.to_uppercase(),
            inputs: tensors(&row, Some(input_shapes), input_types)?,
            outputs: tensors(&row, output_shapes, output_types)?,
        };
        let read_duration = |column| match row.non_negative(column)? {
            us if us > MAX_DURATION_US => Err(row.error_in(column, "longer than a day")),
            us => Ok(us),
        };
        // Collectives are not stored, so a time that one lacks does no harm.
        let duration = duration.filter(|_| !operator.is_communication());
        profile.calls.push((operator, duration.map(read_duration).transpose()?.unwrap_or(0.0)));
    }
    if needs_times && profile.calls.iter().all(|(operator, _)| operator.inputs.is_empty()) {
        let cause = match profile.calls.len() {
            0 => "there are no rows below the header".into(),
            _ => format!("no kernel has shapes: {SHAPES_HINT}"),
        };
        return Err(InputError::new(path, cause));
    }
    Ok(profile)
}

fn tensors(row: &Row, shapes: Option<Column>, types: Option<Column>) -> Result<Vec<Tensor>, InputError> {
    let types = types.filter(|&types| !row.is_unknown(types)).map_or("", |types| row.text(types));
    // An empty cell is a scalar's shape where a data type says that there is one.
    let is_given =
        |&shapes: &Column| !row.is_unknown(shapes) || row.text(shapes).is_empty() && !types.is_empty();
    let Some(shapes) = shapes.filter(is_given) else { return Ok(Vec::new()) };
    Tensor::parse_list(row.text(shapes), types).map_err(|cause| row.error_in(shapes, cause))
}
