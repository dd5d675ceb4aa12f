//! An operator's time: looked up where it was measured, else estimated from its work.

use std::collections::HashMap;

use profile_agent_core::device::DeviceKind;
use serde::Serialize;

use super::curve::Curve;
use super::work::{Family, Work};
use super::{DataType, Environment, Operator, Record, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Measured,
    Estimated,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Prediction {
    /// `None` where the source is unknown.
    pub duration_us: Option<f64>,
    pub source: Source,
}

// Distances between two operators, in doublings of their work.
/// Even the same work is this far away, so that one noisy neighbour does not decide alone.
const NOISE_DISTANCE: f64 = 0.5;
/// Another kernel, data type or order of operands.
const VARIANT_DISTANCE: f64 = 1.0;
/// A relative this far away says as much as the device's curve does.
const CURVE_DISTANCE: f64 = 4.0;
/// The profilers' resolution.
const SHORTEST_US: f64 = 0.001;

#[derive(Debug)]
struct Known {
    record: Record,
    work: Option<Work>,
}

/// What one device's records say. It holds no connection, and threads can share it.
#[derive(Debug, Default)]
pub struct Predictor {
    wanted: Environment,
    /// The newest environment among those that were asked for.
    environment: Option<Environment>,
    other_devices: Vec<String>,
    known: Vec<Known>,
    by_kind: HashMap<String, Vec<usize>>,
    by_family: HashMap<Family, Vec<usize>>,
    matrix: Option<Curve>,
    memory: Option<Curve>,
}

impl Predictor {
    /// Takes records oldest first. Of the devices that `wanted` and `processor` allow, the newest is used.
    pub fn new(mut records: Vec<Record>, wanted: &Environment, processor: Option<DeviceKind>) -> Self {
        records.retain(|record| {
            let own = record.operator.processor();
            (processor.is_none() || own.is_none() || own == processor)
                && wanted.allows_device(&record.environment)
                && !record.operator.is_communication()
        });
        let newest = records.iter().rfind(|record| wanted.allows(&record.environment)).or(records.last());
        let Some((environment, processor)) = newest.map(|r| (r.environment.clone(), r.operator.processor()))
        else {
            return Self::default();
        };
        let (own, others): (Vec<_>, Vec<_>) = records.into_iter().partition(|record| {
            environment.allows_device(&record.environment) && record.operator.processor() == processor
        });
        let mut other_devices: Vec<_> = others.into_iter().filter_map(|r| r.environment.device).collect();
        other_devices.sort();
        other_devices.dedup();

        let known: Vec<_> = own.into_iter().map(|record| Known { work: work_of(&record), record }).collect();
        let (mut by_kind, mut by_family) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for (index, Known { record, work }) in known.iter().enumerate() {
            by_kind.entry(record.operator.kind.to_lowercase()).or_default().push(index);
            if let Some(work) = work {
                by_family.entry(work.family.clone()).or_default().push(index);
            }
        }
        let (matrix, memory) = curves(&known);
        let (wanted, environment) = (wanted.clone(), Some(environment));
        Self { wanted, environment, other_devices, known, by_kind, by_family, matrix, memory }
    }

    /// The environment whose times are given. `None` where the database has nothing for the device.
    pub fn environment(&self) -> Option<&Environment> {
        self.environment.as_ref()
    }

    /// Devices that could have been meant, and were left out.
    pub fn other_devices(&self) -> &[String] {
        &self.other_devices
    }

    pub fn predict(&self, operator: &Operator) -> Prediction {
        let work = Work::of(operator).filter(|_| !operator.is_communication());
        let same = self.same_as(operator, work.as_ref());
        let mean_in = |allowed: &Environment| {
            let records = same.iter().filter(|record| allowed.allows(&record.environment));
            let (total, samples) = records.fold((0.0, 0.0), |(total, samples), record| {
                (total + record.duration_us * record.samples as f64, samples + record.samples as f64)
            });
            (samples > 0.0).then(|| total / samples)
        };
        let newest = self.environment.as_ref().filter(|newest| self.wanted.allows(newest));
        let (duration_us, source) = match newest.and_then(mean_in).or_else(|| mean_in(&self.wanted)) {
            Some(us) => (Some(us), Source::Measured),
            // The same operator under other software is the best estimate there is.
            None => match mean_in(&Environment::default()).or_else(|| self.estimate(operator, &work?)) {
                Some(us) => (Some(us), Source::Estimated),
                None => (None, Source::Unknown),
            },
        };
        Prediction { duration_us, source }
    }

    fn listed<'a>(&'a self, indices: Option<&'a Vec<usize>>) -> impl Iterator<Item = &'a Known> {
        indices.into_iter().flatten().map(|&index| &self.known[index])
    }

    fn same_as(&self, operator: &Operator, work: Option<&Work>) -> Vec<&Record> {
        if let Some(work) = work.filter(|_| operator.is_generic()) {
            let same = |known: &&Known| {
                known.work.as_ref().is_some_and(|own| own.flops == work.flops && own.extents == work.extents)
                    && Some(known.record.precision) == operator.precision()
            };
            return self.listed(self.by_family.get(&work.family)).filter(same).map(|k| &k.record).collect();
        }
        let same = |record: &&Record| {
            let own = &record.operator;
            // MindSpeed notes the model's data type alone, also for its fp32 and integer bookkeeping.
            let precision_agrees = own.precision().is_some()
                || operator.precision().is_none_or(|precision| {
                    precision == record.precision
                        || precision == DataType::FP32 && !work.is_some_and(Work::is_matrix)
                });
            (operator.core.is_empty() || own.core.is_empty() || operator.core == own.core)
                && agree(&operator.inputs, &own.inputs)
                && (operator.outputs.is_empty()
                    || own.outputs.is_empty()
                    || agree(&operator.outputs, &own.outputs))
                && precision_agrees
        };
        self.listed(self.by_kind.get(&operator.kind.to_lowercase())).map(|k| &k.record).filter(same).collect()
    }

    fn curve_us(&self, work: &Work) -> Option<f64> {
        if work.is_matrix() { &self.matrix } else { &self.memory }.as_ref().map(|c| c.time_us(work.size()))
    }

    /// The device's curve, corrected by how far the operator's nearest relatives lie from it.
    fn estimate(&self, operator: &Operator, work: &Work) -> Option<f64> {
        let mut relatives = self.by_family.get(&work.family);
        if relatives.is_none() && matches!(work.family, Family::Attention | Family::AttentionBackward) {
            relatives =
                [Family::Attention, Family::AttentionBackward].iter().find_map(|f| self.by_family.get(f));
        }
        let (mut sum, mut weights) = (0.0, CURVE_DISTANCE.powi(-4));
        for Known { record, work: own } in self.listed(relatives) {
            let own = own.as_ref()?;
            let doublings = |a: f64, b: f64| (a / b).log2().powi(2);
            let extents: f64 = work.extents.iter().zip(&own.extents).map(|(a, b)| doublings(*a, *b)).sum();
            let differences = [
                !operator.is_generic() && !operator.kind.eq_ignore_ascii_case(&record.operator.kind),
                !operator.is_generic() && work.transposed != own.transposed,
                operator.precision().is_some_and(|precision| precision != record.precision),
                !self.environment.as_ref()?.allows(&record.environment),
            ];
            let squared = NOISE_DISTANCE.powi(2)
                + doublings(work.size(), own.size())
                + (extents / work.extents.len() as f64).min(VARIANT_DISTANCE.powi(2))
                + differences.iter().filter(|&&differs| differs).count() as f64 * VARIANT_DISTANCE.powi(2);
            let weight = squared.powi(-2);
            sum += weight * (record.duration_us.max(SHORTEST_US) / self.curve_us(own)?).ln();
            weights += weight;
        }
        let us = self.curve_us(work)? * (sum / weights).exp();
        Some(us.max(self.memory_floor_us(work, relatives))).filter(|us| us.is_finite())
    }

    /// A thin product waits for its operands. It is taken to move them no faster than the device's
    /// curve says, or than its fastest relative did.
    fn memory_floor_us(&self, work: &Work, relatives: Option<&Vec<usize>>) -> f64 {
        let Some(memory) = self.memory.as_ref().filter(|_| work.is_matrix()) else { return 0.0 };
        let share =
            |known: &Known| Some(known.record.duration_us / memory.time_us(known.work.as_ref()?.bytes));
        memory.time_us(work.bytes) * self.listed(relatives).filter_map(share).fold(1.0, f64::min)
    }
}

/// MindSpeed's rows have no data type for each tensor; the row's own stands in.
fn work_of(record: &Record) -> Option<Work> {
    let mut operator = record.operator.clone();
    for tensor in operator.inputs.iter_mut().chain(&mut operator.outputs) {
        tensor.data_type.get_or_insert(record.precision);
    }
    Work::of(&operator)
}

/// The curves of the matrix unit and of memory traffic.
fn curves(known: &[Known]) -> (Option<Curve>, Option<Curve>) {
    let timed =
        || known.iter().filter_map(|k| Some((k.work.as_ref()?, k.record.duration_us.max(SHORTEST_US))));
    // The shortest operator is all launch if it is tiny; otherwise a launch is lost in the rest.
    let launch_us = timed().filter(|(work, _)| work.bytes <= TINY_BYTES).map(|(_, us)| us).reduce(f64::min);
    let curve = |is_matrix| {
        let points = timed().filter(|(work, _)| work.is_matrix() == is_matrix).map(|(w, us)| (w.size(), us));
        Curve::fit(&points.collect::<Vec<_>>(), launch_us.unwrap_or(0.0))
    };
    (curve(true), curve(false))
}

const TINY_BYTES: f64 = 65536.0;

/// The same shapes, and the same data types where both are known. Absent operands at the end do not count.
fn agree(one: &[Tensor], other: &[Tensor]) -> bool {
    let absent = Tensor::default();
    (0..one.len().max(other.len())).all(|index| {
        let (a, b) = (one.get(index).unwrap_or(&absent), other.get(index).unwrap_or(&absent));
        a.shape == b.shape && a.data_type.zip(b.data_type).is_none_or(|(a, b)| a == b)
    })
}
