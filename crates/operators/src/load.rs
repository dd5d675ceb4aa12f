//! Reading the rows back, MindSpeed's own among them.

use std::collections::HashMap;

use rusqlite::Connection;

use super::database::UNKNOWN;
use super::{DataType, Environment, Operator, Record, Tensor};

struct Samples {
    input_types: String,
    output_types: String,
    count: u64,
    total_us: f64,
    last_import: i64,
}

pub fn read(connection: &Connection) -> rusqlite::Result<Vec<Record>> {
    // Both tables as of one moment.
    let transaction = connection.unchecked_transaction()?;
    let has = |table| transaction.prepare("SELECT 1 FROM sqlite_master WHERE name = ?")?.exists([table]);
    if !has("operator_history")? {
        return Ok(Vec::new());
    }
    let mut samples = HashMap::<i64, Vec<Samples>>::new();
    if has("profile_agent_samples")? {
        let mut statement = transaction.prepare(
            "SELECT operator, input_types, output_types, samples, total_us, last_import FROM profile_agent_samples",
        )?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            samples.entry(row.get(0)?).or_default().push(Samples {
                input_types: row.get(1)?,
                output_types: row.get(2)?,
                count: row.get::<_, i64>(3)?.max(1).unsigned_abs(),
                total_us: row.get(4)?,
                last_import: row.get(5)?,
            });
        }
    }
    let mut statement = transaction.prepare(
        "SELECT id, types, accelerator_core, input_shape, output_shape, duration, device, jit, cann, driver, dtype
         FROM operator_history ORDER BY id",
    )?;
    let (mut rows, mut records) = (statement.query([])?, Vec::new());
    while let Some(row) = rows.next()? {
        let text = |name: &str| row.get::<_, String>(name).ok();
        let Some(mean_us) = row.get::<_, f64>("duration").ok().filter(|us| us.is_finite() && *us >= 0.0)
        else {
            continue;
        };
        let untyped = || {
            let (input_types, output_types) = Default::default();
            vec![Samples { input_types, output_types, count: 1, total_us: mean_us, last_import: 0 }]
        };
        let parts = samples.remove(&row.get("id")?).unwrap_or_else(untyped);
        // MindSpeed may have moved the mean since; the parts follow it.
        let (count, total_us) =
            parts.iter().fold((0.0, 0.0), |(n, us), p| (n + p.count as f64, us + p.total_us));
        let scale = mean_us * count / total_us;
        let record = |part: &Samples| {
            let tensors =
                |name, types| text(name).map_or(Some(Vec::new()), |s| Tensor::parse_list(&s, types).ok());
            let operator = Operator {
                kind: text("types")?,
                core: text("accelerator_core").unwrap_or_default(),
                inputs: tensors("input_shape", &part.input_types)?,
                outputs: tensors("output_shape", &part.output_types)?,
            };
            let named = |name| text(name).or_else(|| Some(UNKNOWN.into()));
            let jit = Some(row.get("jit").unwrap_or(false));
            let environment =
                Environment { device: named("device"), cann: named("cann"), driver: named("driver"), jit };
            let precision = text("dtype").and_then(|name| DataType::parse(&name)).unwrap_or(DataType::BF16);
            let is_alone = parts.len() == 1 || !scale.is_finite();
            let duration_us = if is_alone { mean_us } else { scale * part.total_us / part.count as f64 };
            Some((
                part.last_import,
                Record { operator, environment, precision, duration_us, samples: part.count },
            ))
        };
        records.extend(parts.iter().filter_map(record));
    }
    records.sort_by_key(|(last_import, _)| *last_import);
    Ok(records.into_iter().map(|(_, record)| record).collect())
}
