//! The Ascend profiler's `kernel_details.csv`, and `msprof`'s `op_summary`, which names three columns
//! otherwise.

use std::collections::HashMap;
use std::path::Path;

use profile_agent_core::io::{Column, InputError, Numbers, Row, Table, find_unit_slip};

use crate::calls::{MAX_DURATION_US, Profile};
use crate::operator::{Operator, Tensor};

const SHAPES_HINT: &str = "profile with record_shapes=True and profiler_level Level1 or higher";
const KIND: [&str; 2] = ["Type", "OP Type"];
const CORE: [&str; 2] = ["Accelerator Core", "Task Type"];
const DURATION: [&str; 2] = ["Duration(us)", "Task Duration(us)"];
const INPUT_SHAPES: &str = "Input Shapes";
/// They are not used, but show which decimal mark the file has.
const OTHER_TIMES: [&str; 4] =
    ["Start Time(us)", "Wait Time(us)", "Task Start Time(us)", "Task Wait Time(us)"];

struct Columns {
    kind: Column,
    core: Option<Column>,
    duration: Option<Column>,
    input_shapes: Column,
    input_types: Option<Column>,
    output_shapes: Option<Column>,
    output_types: Option<Column>,
}

pub fn parse(path: &Path, text: &str, needs_times: bool) -> Result<Profile, InputError> {
    let names = [KIND.as_slice(), &CORE, &DURATION, &[INPUT_SHAPES]].concat();
    let table = Table::parse_with_any(path, text, &names)?;
    let columns = Columns::find(&table, needs_times)?;
    let other_times = OTHER_TIMES.iter().filter_map(|name| table.column(name).ok()?);
    let times: Vec<_> =
        columns.duration.into_iter().chain(other_times).map(|time| (time, Numbers::Any)).collect();
    let table = table.with_numbers(times);

    let calls: Vec<_> = table.rows().map(|row| columns.call(&row)).collect::<Result<_, _>>()?;
    if let Some(duration) = columns.duration {
        if calls.is_empty() {
            return Err(InputError::new(path, "there are no rows below the header"));
        }
        if calls.iter().all(|(operator, _)| operator.inputs.is_empty()) {
            return Err(InputError::new(path, format!("no kernel has shapes: {SHAPES_HINT}")));
        }
        check_time_units(&table, &calls, duration)?;
    }
    Ok(Profile { device: "Ascend".into(), calls })
}

impl Columns {
    fn find(table: &Table, needs_times: bool) -> Result<Self, InputError> {
        let no_shapes =
            || table.header_error(format!("the header has no column {INPUT_SHAPES}: {SHAPES_HINT}"));
        Ok(Self {
            kind: table.require_any(&KIND)?,
            core: table.column_named_any(&CORE)?,
            duration: needs_times.then(|| table.require_any(&DURATION)).transpose()?,
            input_shapes: table.column(INPUT_SHAPES)?.ok_or_else(no_shapes)?,
            input_types: table.column("Input Data Types")?,
            output_shapes: table.column("Output Shapes")?,
            output_types: table.column("Output Data Types")?,
        })
    }

    /// The row's operator, and its time where that is wanted.
    fn call(&self, row: &Row) -> Result<(Operator, f64), InputError> {
        if row.text(self.kind).is_empty() {
            return Err(row.error_in(self.kind, "empty, but must be an operator's type"));
        }
        let operator = Operator {
            kind: row.text(self.kind).into(),
            core: known_text(row, self.core).to_uppercase(),
            inputs: tensors(row, Some(self.input_shapes), self.input_types)?,
            outputs: tensors(row, self.output_shapes, self.output_types)?,
        };
        // Collectives are not stored, so a time that one lacks does no harm.
        let Some(duration) = self.duration.filter(|_| !operator.is_communication()) else {
            return Ok((operator, 0.0));
        };
        let duration_us = row.non_negative(duration)?;
        if duration_us > MAX_DURATION_US {
            return Err(row.error_in(duration, "longer than a day"));
        }
        Ok((operator, duration_us))
    }
}

/// Calls of one kernel on the same shapes take about the same time.
fn check_time_units(table: &Table, calls: &[(Operator, f64)], duration: Column) -> Result<(), InputError> {
    let mut times = HashMap::<&Operator, Vec<(Row, f64)>>::new();
    for (row, (operator, duration_us)) in table.rows().zip(calls) {
        // Without shapes the work may be any. The first call of an AI CPU kernel loads its library.
        let has_shapes = operator.inputs.iter().any(|tensor| !tensor.shape.is_empty());
        if has_shapes && operator.core != "AI_CPU" {
            times.entry(operator).or_default().push((row, *duration_us));
        }
    }
    let slips = times.into_values().filter_map(find_unit_slip);
    let Some(slip) = slips.min_by_key(|slip| slip.odd.line()) else { return Ok(()) };
    let reference = format!("the same kernel takes on line {}", slip.typical.line());
    let cause = format!("{}, or delete the row", slip.cause(&reference, "microseconds"));
    Err(slip.odd.error_in(duration, cause))
}

/// Empty where the column is absent, or the cell says `N/A`.
fn known_text<'a>(row: &Row<'a>, column: Option<Column>) -> &'a str {
    column.filter(|&column| !row.is_unknown(column)).map_or("", |column| row.text(column))
}

fn tensors(row: &Row, shapes: Option<Column>, types: Option<Column>) -> Result<Vec<Tensor>, InputError> {
    let types = known_text(row, types);
    // An empty cell is a scalar's shape where a data type says that there is one.
    let is_given =
        |&shapes: &Column| !row.is_unknown(shapes) || row.text(shapes).is_empty() && !types.is_empty();
    let Some(shapes) = shapes.filter(is_given) else { return Ok(Vec::new()) };
    Tensor::parse_list(row.text(shapes), types).map_err(|cause| row.error_in(shapes, cause))
}
