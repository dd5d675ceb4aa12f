//! The Ascend profiler's `kernel_details.csv`, and `msprof`'s `op_summary`, which names three columns
//! otherwise.

use std::collections::HashMap;
use std::io::{self, BufRead};
use std::path::Path;

use profile_agent_core::io::{Column, InputError, LongTable, Numbers, Row, Table, find_unit_slip};

use crate::calls::MAX_DURATION_US;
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

/// Visits each call with its microseconds, and returns the device's name.
pub fn parse<R: BufRead>(
    path: &Path,
    open: impl Fn() -> io::Result<R>,
    needs_times: bool,
    mut visit: impl FnMut(Operator, f64),
) -> Result<String, InputError> {
    let names = [KIND.as_slice(), &CORE, &DURATION, &[INPUT_SHAPES]].concat();
    let time_columns = |table: &Table| {
        let duration = Columns::find(table, needs_times)?.duration;
        let other_times = OTHER_TIMES.iter().filter_map(|name| table.column(name).ok()?);
        Ok(duration.into_iter().chain(other_times).map(|time| (time, Numbers::Any)).collect())
    };
    let mut checks = Checks::default();
    LongTable { path, open, names: &names }.visit(time_columns, |table| {
        let columns = Columns::find(table, needs_times)?;
        checks.duration_name = columns.duration.map(|column| table.name_of(column).to_owned());
        for row in table.rows() {
            let (operator, duration_us) = columns.call(&row)?;
            checks.note(&operator, row.line(), duration_us);
            visit(operator, duration_us);
        }
        Ok(())
    })?;
    checks.conclude(path)?;
    Ok("Ascend".into())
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

/// What can be judged only once every row has been seen.
#[derive(Default)]
struct Checks {
    /// `None` where times are not wanted.
    duration_name: Option<String>,
    has_rows: bool,
    has_inputs: bool,
    /// Lines and times of each kernel: its first calls, and then only the shortest and the longest of the rest.
    times: HashMap<Operator, Vec<(u64, f64)>>,
}

impl Checks {
    /// Enough for a median that a few odd rows do not move.
    const FIRST_CALLS: usize = 31;

    fn note(&mut self, operator: &Operator, line: u64, duration_us: f64) {
        self.has_rows = true;
        self.has_inputs |= !operator.inputs.is_empty();
        // Without shapes the work may be any. The first call of an AI CPU kernel loads its library.
        let has_shapes = operator.inputs.iter().any(|tensor| !tensor.shape.is_empty());
        if !has_shapes || operator.core == "AI_CPU" || duration_us == 0.0 {
            return;
        }
        let call = (line, duration_us);
        let Some(calls) = self.times.get_mut(operator) else {
            self.times.insert(operator.clone(), vec![call]);
            return;
        };
        match calls.get_mut(Self::FIRST_CALLS..) {
            Some([shortest, _]) if duration_us < shortest.1 => *shortest = call,
            Some([_, longest]) if duration_us > longest.1 => *longest = call,
            Some([]) => calls.extend([call, call]),
            Some(_) => {}
            None => calls.push(call),
        }
    }

    fn conclude(self, path: &Path) -> Result<(), InputError> {
        let Some(duration_name) = self.duration_name else { return Ok(()) };
        if !self.has_rows {
            return Err(InputError::new(path, "there are no rows below the header"));
        }
        if !self.has_inputs {
            return Err(InputError::new(path, format!("no kernel has shapes: {SHAPES_HINT}")));
        }
        // Calls of one kernel on the same shapes take about the same time.
        let slips = self.times.into_values().filter_map(find_unit_slip);
        let Some(slip) = slips.min_by_key(|slip| slip.odd) else { return Ok(()) };
        let reference = format!("the same kernel takes on line {}", slip.typical);
        let cause = format!("{}, or delete the row", slip.cause(&reference, "microseconds"));
        Err(InputError::new(path, cause).at_line(slip.odd).in_column(duration_name))
    }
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
