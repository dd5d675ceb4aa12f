//! Adding one file's measurements, in one transaction.

use std::collections::BTreeMap;

use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use sha2::{Digest, Sha256};

use super::{DataType, Operator, SCHEMA_VERSION, Tensor};

/// Calls and nanoseconds. Whole numbers, so that the order of rows does not change the digest.
pub type Totals<'a> = BTreeMap<&'a Operator, (u32, u128)>;

pub struct Place<'a> {
    pub device: &'a str,
    pub cann: &'a str,
    pub driver: &'a str,
    pub jit: bool,
}

/// Of the measurements and not of the file's bytes, so that a copy saved another way is recognised.
/// Databases keep it: its text must not change.
fn digest(totals: &Totals, place: &Place) -> Vec<u8> {
    let mut hash = Sha256::new();
    hash.update(format!("{}\0{}\0{}\0{}\0", place.device, place.cann, place.driver, place.jit));
    for (operator, (samples, total_ns)) in totals {
        hash.update(format!("{}\0{}\0{samples}\0{total_ns}\0", operator.kind, operator.core));
        for tensors in [&operator.inputs, &operator.outputs] {
            hash.update(format!("{}\0{}\0", Tensor::shapes_text(tensors), Tensor::types_text(tensors)));
        }
    }
    hash.finalize().to_vec()
}

/// Returns how many operators are new, or `None` for measurements that were there already.
pub fn store(connection: &mut Connection, totals: &Totals, place: &Place) -> rusqlite::Result<Option<u64>> {
    // Taking the write lock first makes a second writer wait; one that had read before would fail.
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    transaction.execute_batch(include_str!("schema.sql"))?;
    transaction.pragma_update(None, "user_version", SCHEMA_VERSION)?;
    if transaction
        .execute("INSERT OR IGNORE INTO profile_agent_imports (digest) VALUES (?)", [digest(totals, place)])?
        == 0
    {
        return Ok(None);
    }
    let (import, mut added) = (transaction.last_insert_rowid(), 0);
    for (operator, &(samples, total_ns)) in totals {
        let (inputs, outputs) =
            (Tensor::shapes_text(&operator.inputs), Tensor::shapes_text(&operator.outputs));
        let dtype = operator.precision().unwrap_or(DataType::FP32).name();
        let Place { device, cann, driver, jit } = place;
        let key = params![operator.kind, operator.core, inputs, outputs, device, jit, cann, driver, dtype];
        let found: Option<(i64, Option<f64>, f64)> = transaction
            .prepare_cached(
                "SELECT id, duration, (SELECT total(samples) FROM profile_agent_samples WHERE operator = id)
                 FROM operator_history
                 WHERE (types, accelerator_core, input_shape, output_shape, device, jit, cann, driver, dtype)
                     = (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            )?
            .query_row(key, |row| Ok((row.get(0)?, row.get(1).ok(), row.get(2)?)))
            .optional()?;
        let (id, old_us, old_samples) = match found {
            Some(found) => found,
            None => {
                let insert = "INSERT INTO operator_history
                    (types, accelerator_core, input_shape, output_shape, device, jit, cann, driver, dtype, reverse1)
                    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 'None')";
                (transaction.prepare_cached(insert)?.insert(key)?, None, 0.0)
            }
        };
        let (mut samples, mut total_us) = (samples, total_ns as f64 / 1e3);
        // MindSpeed keeps no count, so a row of its own weighs as one call.
        if let Some(us) = old_us.filter(|_| old_samples == 0.0) {
            (samples, total_us) = (samples + 1, total_us + us);
        }
        let mean_us = (old_us.unwrap_or(0.0) * old_samples + total_us) / (old_samples + f64::from(samples));
        transaction
            .prepare_cached("UPDATE operator_history SET duration = ? WHERE id = ?")?
            .execute((mean_us, id))?;
        let types = [&operator.inputs, &operator.outputs].map(|tensors| Tensor::types_text(tensors));
        let is_new: bool = transaction
            .prepare_cached(
                "INSERT INTO profile_agent_samples VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                 ON CONFLICT DO UPDATE SET samples = samples + ?4, total_us = total_us + ?5, last_import = ?6
                 RETURNING samples = ?4",
            )?
            .query_row(params![id, types[0], types[1], samples, total_us, import], |row| row.get(0))?;
        added += u64::from(is_new);
    }
    transaction.commit()?;
    Ok(Some(added))
}
