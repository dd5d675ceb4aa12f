//! Adding one file's measurements, in one transaction.

use std::collections::BTreeMap;

use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use sha2::{Digest, Sha256};

use crate::operator::{DataType, Operator, Tensor};

/// Kept as SQLite's `user_version`. A database that only MindSpeed wrote has 0.
pub const SCHEMA_VERSION: u32 = 1;

/// Calls and nanoseconds. Whole numbers, so that the order of rows does not change the digest.
pub type Totals<'a> = BTreeMap<&'a Operator, (u32, u128)>;

/// An environment with all its parts, as a row has it.
pub struct StoredEnvironment<'a> {
    pub device: &'a str,
    pub cann: &'a str,
    pub driver: &'a str,
    pub jit: bool,
}

/// Of the measurements and not of the file's bytes, so that a copy saved another way is recognised.
/// Databases keep it: its text must not change.
fn digest(totals: &Totals, environment: &StoredEnvironment) -> Vec<u8> {
    let mut hash = Sha256::new();
    let StoredEnvironment { device, cann, driver, jit } = environment;
    hash.update(format!("{device}\0{cann}\0{driver}\0{jit}\0"));
    for (operator, (samples, total_ns)) in totals {
        hash.update(format!("{}\0{}\0{samples}\0{total_ns}\0", operator.kind, operator.core));
        for tensors in [&operator.inputs, &operator.outputs] {
            hash.update(format!("{}\0{}\0", Tensor::shapes_text(tensors), Tensor::types_text(tensors)));
        }
    }
    hash.finalize().to_vec()
}

/// Returns how many operators are new, or `None` for measurements that were there already.
pub fn store(
    connection: &mut Connection,
    totals: &Totals,
    environment: &StoredEnvironment,
) -> rusqlite::Result<Option<u64>> {
    // Taking the write lock first makes a second writer wait; one that had read before would fail.
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    transaction.execute_batch(include_str!("schema.sql"))?;
    transaction.pragma_update(None, "user_version", SCHEMA_VERSION)?;
    let remember = "INSERT OR IGNORE INTO profile_agent_imports (digest) VALUES (?)";
    if transaction.execute(remember, [digest(totals, environment)])? == 0 {
        return Ok(None);
    }
    let import = transaction.last_insert_rowid();
    let mut added = 0;
    for (operator, &(samples, total_ns)) in totals {
        let row = history_row(&transaction, operator, environment)?;
        let is_new = add_samples(&transaction, &row, operator, samples, total_ns as f64 / 1e3, import)?;
        added += u64::from(is_new);
    }
    transaction.commit()?;
    Ok(Some(added))
}

/// A row of MindSpeed's table.
struct HistoryRow {
    id: i64,
    mean_us: Option<f64>,
    /// The calls that our own table has for it.
    samples: f64,
}

/// Finds an operator's row, or adds one without a time.
fn history_row(
    connection: &Connection,
    operator: &Operator,
    environment: &StoredEnvironment,
) -> rusqlite::Result<HistoryRow> {
    const FIND: &str =
        "SELECT id, duration, (SELECT total(samples) FROM profile_agent_samples WHERE operator = id)
        FROM operator_history
        WHERE (types, accelerator_core, input_shape, output_shape, device, jit, cann, driver, dtype)
            = (?, ?, ?, ?, ?, ?, ?, ?, ?)";
    const INSERT: &str = "INSERT INTO operator_history
        (types, accelerator_core, input_shape, output_shape, device, jit, cann, driver, dtype, reverse1)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 'None')";
    let inputs = Tensor::shapes_text(&operator.inputs);
    let outputs = Tensor::shapes_text(&operator.outputs);
    let dtype = operator.precision().unwrap_or(DataType::FP32).name();
    let StoredEnvironment { device, cann, driver, jit } = environment;
    let key = params![operator.kind, operator.core, inputs, outputs, device, jit, cann, driver, dtype];
    let found = connection
        .prepare_cached(FIND)?
        .query_row(key, |row| {
            Ok(HistoryRow { id: row.get(0)?, mean_us: row.get(1).ok(), samples: row.get(2)? })
        })
        .optional()?;
    match found {
        Some(row) => Ok(row),
        None => Ok(HistoryRow {
            id: connection.prepare_cached(INSERT)?.insert(key)?,
            mean_us: None,
            samples: 0.0,
        }),
    }
}

/// Returns whether these are the row's first calls with the operator's data types.
fn add_samples(
    connection: &Connection,
    row: &HistoryRow,
    operator: &Operator,
    mut samples: u32,
    mut total_us: f64,
    import: i64,
) -> rusqlite::Result<bool> {
    const ADD: &str = "INSERT INTO profile_agent_samples VALUES (?1, ?2, ?3, ?4, ?5, ?6)
        ON CONFLICT DO UPDATE SET samples = samples + ?4, total_us = total_us + ?5, last_import = ?6
        RETURNING samples = ?4";
    // MindSpeed keeps no count, so a row of its own weighs as one call.
    if let Some(mean_us) = row.mean_us.filter(|_| row.samples == 0.0) {
        samples += 1;
        total_us += mean_us;
    }
    let earlier_us = row.mean_us.unwrap_or(0.0) * row.samples;
    let mean_us = (earlier_us + total_us) / (row.samples + f64::from(samples));
    connection
        .prepare_cached("UPDATE operator_history SET duration = ? WHERE id = ?")?
        .execute((mean_us, row.id))?;
    let input_types = Tensor::types_text(&operator.inputs);
    let output_types = Tensor::types_text(&operator.outputs);
    let values = params![row.id, input_types, output_types, samples, total_us, import];
    connection.prepare_cached(ADD)?.query_row(values, |added| added.get(0))
}
