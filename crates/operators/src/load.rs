//! Reading the rows back, MindSpeed's own among them.

use std::collections::HashMap;

use rusqlite::{Connection, Row};

use crate::operator::{DataType, Operator, Tensor};
use crate::record::{Environment, Record, UNKNOWN};

/// The calls of one row that had the same data types.
#[derive(Default)]
struct Samples {
    input_types: String,
    output_types: String,
    count: u64,
    total_us: f64,
    last_import: i64,
}

/// Every record, oldest first.
pub fn read(connection: &Connection) -> rusqlite::Result<Vec<Record>> {
    // The transaction gives both tables as of one moment.
    let transaction = connection.unchecked_transaction()?;
    if !has_table(&transaction, "operator_history")? {
        return Ok(Vec::new());
    }
    let mut samples_by_row = read_samples(&transaction)?;
    let mut statement = transaction.prepare(
        "SELECT id, types, accelerator_core, input_shape, output_shape, duration, device, jit, cann, driver, dtype
         FROM operator_history ORDER BY id",
    )?;
    let mut rows = statement.query([])?;
    let mut records = Vec::new();
    while let Some(row) = rows.next()? {
        let Some(mean_us) = row.get::<_, f64>("duration").ok().filter(|us| us.is_finite() && *us >= 0.0)
        else {
            continue;
        };
        let mindspeeds_own = || vec![Samples { count: 1, total_us: mean_us, ..Samples::default() }];
        let parts = samples_by_row.remove(&row.get("id")?).unwrap_or_else(mindspeeds_own);
        // MindSpeed may have moved the row's mean since the parts were stored, and they follow it.
        let count: f64 = parts.iter().map(|part| part.count as f64).sum();
        let total_us: f64 = parts.iter().map(|part| part.total_us).sum();
        let scale = mean_us * count / total_us;
        for part in &parts {
            let is_alone = parts.len() == 1 || !scale.is_finite();
            let duration_us = if is_alone { mean_us } else { scale * part.total_us / part.count as f64 };
            records.extend(record(row, part, duration_us).map(|record| (part.last_import, record)));
        }
    }
    records.sort_by_key(|(last_import, _)| *last_import);
    Ok(records.into_iter().map(|(_, record)| record).collect())
}

fn has_table(connection: &Connection, name: &str) -> rusqlite::Result<bool> {
    connection.prepare("SELECT 1 FROM sqlite_master WHERE name = ?")?.exists([name])
}

fn read_samples(connection: &Connection) -> rusqlite::Result<HashMap<i64, Vec<Samples>>> {
    let mut by_row = HashMap::<i64, Vec<Samples>>::new();
    if !has_table(connection, "profile_agent_samples")? {
        return Ok(by_row);
    }
    let mut statement = connection.prepare(
        "SELECT operator, input_types, output_types, samples, total_us, last_import FROM profile_agent_samples",
    )?;
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next()? {
        by_row.entry(row.get(0)?).or_default().push(Samples {
            input_types: row.get(1)?,
            output_types: row.get(2)?,
            count: row.get::<_, i64>(3)?.max(1).unsigned_abs(),
            total_us: row.get(4)?,
            last_import: row.get(5)?,
        });
    }
    Ok(by_row)
}

/// None where the row has no type, or a shape that cannot be read.
fn record(row: &Row, part: &Samples, duration_us: f64) -> Option<Record> {
    let text = |column: &str| row.get::<_, String>(column).ok();
    let tensors = |column: &str, types: &str| match text(column) {
        Some(shapes) => Tensor::parse_list(&shapes, types).ok(),
        None => Some(Vec::new()),
    };
    let name_in = |column: &str| Some(text(column).unwrap_or_else(|| UNKNOWN.into()));
    Some(Record {
        operator: Operator {
            kind: text("types")?,
            core: text("accelerator_core").unwrap_or_default(),
            inputs: tensors("input_shape", &part.input_types)?,
            outputs: tensors("output_shape", &part.output_types)?,
        },
        environment: Environment {
            device: name_in("device"),
            cann: name_in("cann"),
            driver: name_in("driver"),
            jit: Some(row.get("jit").unwrap_or(false)),
        },
        precision: text("dtype").and_then(|name| DataType::parse(&name)).unwrap_or(DataType::BF16),
        duration_us,
        samples: part.count,
    })
}
