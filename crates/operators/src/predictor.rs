//! An operator's time: looked up where it was measured, else estimated from its work.

use std::collections::HashMap;

use profile_agent_core::device::DeviceKind;
use profile_agent_core::units::MIB;
use serde::Serialize;

use crate::curve::Curve;
use crate::operator::{DataType, Operator, Tensor};
use crate::record::{Environment, Record};
use crate::work::{Family, Work};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Measured,
    Estimated,
    Unknown,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Measured => "measured",
            Self::Estimated => "estimated",
            Self::Unknown => "unknown",
        }
    }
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
/// An operator that moves no more than this takes only as long as its launch.
const TINY_BYTES: f64 = 65536.0;

/// No device's cache holds more than an Ascend 910B's second level.
const CACHE_BYTES: f64 = 192.0 * MIB;
/// An estimate heeds so many relatives with less work, and as many with more.
const NEAREST_RELATIVES: usize = 48;

/// The type in lower case, and the shape of the first operand.
type CallKey = (String, Vec<u64>);

fn call_key(operator: &Operator) -> CallKey {
    let first_shape = operator.inputs.first().map(|tensor| tensor.shape.clone());
    (operator.kind.to_lowercase(), first_shape.unwrap_or_default())
}

/// A record, and its work where it has shapes.
#[derive(Debug)]
struct Known {
    record: Record,
    work: Option<Work>,
}

impl Known {
    fn size(&self) -> f64 {
        self.work.as_ref().map_or(0.0, Work::size)
    }
}

/// What one device's records say. It holds no connection, and threads can share it.
#[derive(Debug, Default)]
pub struct Predictor {
    wanted: Environment,
    /// The newest environment among those that were asked for.
    environment: Option<Environment>,
    other_devices: Vec<String>,
    known: Vec<Known>,
    by_call: HashMap<CallKey, Vec<usize>>,
    /// Each in the order of its work.
    by_family: HashMap<Family, Vec<usize>>,
    /// For each family of matrix operators, the least share of the memory curve's time that one of them took.
    fastest_traffic: HashMap<Family, f64>,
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
        let Some(newest) = newest else { return Self::default() };
        let environment = newest.environment.clone();
        let processor = newest.operator.processor();
        let (own, others): (Vec<_>, Vec<_>) = records.into_iter().partition(|record| {
            environment.allows_device(&record.environment) && record.operator.processor() == processor
        });
        let mut other_devices: Vec<_> =
            others.into_iter().filter_map(|record| record.environment.device).collect();
        other_devices.sort();
        other_devices.dedup();

        let known: Vec<_> = own.into_iter().map(|record| Known { work: work_of(&record), record }).collect();
        let mut by_call = HashMap::<CallKey, Vec<usize>>::new();
        let mut by_family = HashMap::<Family, Vec<usize>>::new();
        for (index, Known { record, work }) in known.iter().enumerate() {
            by_call.entry(call_key(&record.operator)).or_default().push(index);
            if let Some(work) = work {
                by_family.entry(work.family.clone()).or_default().push(index);
            }
        }
        for members in by_family.values_mut() {
            members.sort_by(|a, b| known[*a].size().total_cmp(&known[*b].size()));
        }
        let (matrix, memory) = curves(&known);
        let fastest_traffic = memory.as_ref().map(|curve| fastest_traffic(&known, curve)).unwrap_or_default();
        Self {
            wanted: wanted.clone(),
            environment: Some(environment),
            other_devices,
            known,
            by_call,
            fastest_traffic,
            by_family,
            matrix,
            memory,
        }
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
        let newest = self.environment.as_ref().filter(|newest| self.wanted.allows(newest));
        let measured =
            newest.and_then(|newest| mean_us(&same, newest)).or_else(|| mean_us(&same, &self.wanted));
        if measured.is_some() {
            return Prediction { duration_us: measured, source: Source::Measured };
        }
        // The same operator under other software is the best estimate there is.
        let duration_us = mean_us(&same, &Environment::default()).or_else(|| self.estimate(operator, &work?));
        Prediction {
            duration_us,
            source: if duration_us.is_some() { Source::Estimated } else { Source::Unknown },
        }
    }

    /// [`Self::predict`] for an operator that a rehearsal lists. A profiler shows the same call with other
    /// operands at the end and with some of them transposed, so the same work on the same first operand counts.
    pub fn predict_listed(&self, operator: &Operator) -> Prediction {
        let Some(work) = Work::of(operator) else { return self.predict(operator) };
        let elements = |operator: &Operator| operator.inputs.first().map(Tensor::elements);
        let is_same = |known: &&Known| {
            let has_same_arithmetic = known.work.as_ref().is_some_and(|own| own.flops == work.flops);
            let has_same_extents =
                !work.is_matrix() || known.work.as_ref().is_some_and(|own| own.extents == work.extents);
            has_same_arithmetic
                && has_same_extents
                && elements(&known.record.operator) == elements(operator)
                && operator.precision().is_none_or(|precision| precision == known.record.precision)
        };
        let same: Vec<&Record> =
            self.listed(self.family(&work.family)).filter(is_same).map(|known| &known.record).collect();
        match mean_us(&same, &self.wanted) {
            Some(us) => Prediction { duration_us: Some(us), source: Source::Measured },
            None => self.predict(operator),
        }
    }

    fn family(&self, family: &Family) -> &[usize] {
        self.by_family.get(family).map(Vec::as_slice).unwrap_or_default()
    }

    fn listed<'a>(&'a self, indices: &'a [usize]) -> impl Iterator<Item = &'a Known> {
        indices.iter().map(|&index| &self.known[index])
    }

    fn same_as(&self, operator: &Operator, work: Option<&Work>) -> Vec<&Record> {
        if let Some(work) = work.filter(|_| operator.is_generic()) {
            let does_same_work = |known: &&Known| {
                known.work.as_ref().is_some_and(|own| own.flops == work.flops && own.extents == work.extents)
                    && Some(known.record.precision) == operator.precision()
            };
            let family = self.family(&work.family);
            let first = family.partition_point(|&index| self.known[index].size() < work.size());
            let end = family.partition_point(|&index| self.known[index].size() <= work.size());
            let candidates = if work.is_matrix() { &family[first..end] } else { family };
            return self.listed(candidates).filter(does_same_work).map(|known| &known.record).collect();
        }
        let alike = self.by_call.get(&call_key(operator)).map(Vec::as_slice).unwrap_or_default();
        let of_its_kind = self.listed(alike).map(|known| &known.record);
        of_its_kind.filter(|record| is_same_call(operator, work, record)).collect()
    }

    fn curve_us(&self, work: &Work) -> Option<f64> {
        let curve = if work.is_matrix() { &self.matrix } else { &self.memory };
        Some(curve.as_ref()?.time_us(work.size()))
    }

    /// The device's curve, corrected by how far the operator's nearest relatives lie from it.
    fn estimate(&self, operator: &Operator, work: &Work) -> Option<f64> {
        const ATTENTION: [Family; 2] = [Family::Attention, Family::AttentionBackward];
        let mut family = &work.family;
        if self.family(family).is_empty() && ATTENTION.contains(family) {
            family = ATTENTION.iter().find(|other| !self.family(other).is_empty()).unwrap_or(family);
        }
        let all = self.family(family);
        let place = all.partition_point(|&index| self.known[index].size() < work.size());
        let relatives =
            &all[place.saturating_sub(NEAREST_RELATIVES)..all.len().min(place + NEAREST_RELATIVES)];
        // The curve itself counts as a relative that needs no correction.
        let mut total_weight = CURVE_DISTANCE.powi(-4);
        let mut weighted_corrections = 0.0;
        for relative in self.listed(relatives) {
            let weight = self.squared_distance(operator, work, relative)?.powi(-2);
            weighted_corrections += weight * self.correction(work, relative)?.ln();
            total_weight += weight;
        }
        let us = self.curve_us(work)? * (weighted_corrections / total_weight).exp();
        Some(us.max(self.memory_floor_us(work, family))).filter(|us| us.is_finite())
    }

    /// The factor that a relative suggests for the curve's time of `work`.
    fn correction(&self, work: &Work, relative: &Known) -> Option<f64> {
        let (its_work, its_us) = (relative.work.as_ref()?, relative.record.duration_us.max(SHORTEST_US));
        let off_curve = its_us / self.curve_us(its_work)?;
        let leaves_cache = its_work.bytes < CACHE_BYTES && CACHE_BYTES < work.bytes;
        if !leaves_cache || work.is_matrix() || work.is_fill() {
            return Some(off_curve);
        }
        // What the relative owes to the cache is lost. It shows only whether the kernel is slower than memory.
        let at_its_rate_us = its_us * work.bytes / its_work.bytes;
        Some(off_curve.min(at_its_rate_us / self.curve_us(work)?).max(1.0))
    }

    fn squared_distance(&self, operator: &Operator, work: &Work, relative: &Known) -> Option<f64> {
        let record = &relative.record;
        let relatives_work = relative.work.as_ref()?;
        let in_size = squared_doublings(work.size(), relatives_work.size());
        let extent_pairs = work.extents.iter().zip(&relatives_work.extents);
        let in_extents: f64 = extent_pairs.map(|(own, other)| squared_doublings(*own, *other)).sum();
        let in_proportions = (in_extents / work.extents.len() as f64).min(VARIANT_DISTANCE.powi(2));

        let other_kernel =
            !operator.is_generic() && !operator.kind.eq_ignore_ascii_case(&record.operator.kind);
        let other_storage = !operator.is_generic() && work.transposed != relatives_work.transposed;
        let other_precision = operator.precision().is_some_and(|precision| precision != record.precision);
        let other_software = !self.environment.as_ref()?.allows(&record.environment);
        let variants = [other_kernel, other_storage, other_precision, other_software];
        let in_variants =
            variants.iter().filter(|differs| **differs).count() as f64 * VARIANT_DISTANCE.powi(2);
        Some(NOISE_DISTANCE.powi(2) + in_size + in_proportions + in_variants)
    }

    /// A thin product waits for its operands. It is taken to move them no faster than the device's
    /// curve says, or than its fastest relative did.
    fn memory_floor_us(&self, work: &Work, family: &Family) -> f64 {
        let Some(memory) = self.memory.as_ref().filter(|_| work.is_matrix()) else { return 0.0 };
        memory.time_us(work.bytes) * self.fastest_traffic.get(family).copied().unwrap_or(1.0)
    }
}

fn fastest_traffic(known: &[Known], memory: &Curve) -> HashMap<Family, f64> {
    let mut shares = HashMap::new();
    for Known { record, work } in known {
        let Some(work) = work.as_ref().filter(|work| work.is_matrix()) else { continue };
        let least: &mut f64 = shares.entry(work.family.clone()).or_insert(1.0);
        *least = least.min(record.duration_us / memory.time_us(work.bytes));
    }
    shares
}

fn squared_doublings(one: f64, other: f64) -> f64 {
    (one / other).log2().powi(2)
}

/// The mean over all calls in the environments that `allowed` allows.
fn mean_us(records: &[&Record], allowed: &Environment) -> Option<f64> {
    let mut total_us = 0.0;
    let mut samples = 0.0;
    for record in records.iter().filter(|record| allowed.allows(&record.environment)) {
        total_us += record.duration_us * record.samples as f64;
        samples += record.samples as f64;
    }
    (samples > 0.0).then(|| total_us / samples)
}

/// Whether a record of the operator's type is of this very call. What either leaves out agrees with anything.
fn is_same_call(operator: &Operator, work: Option<&Work>, record: &Record) -> bool {
    let stored = &record.operator;
    // MindSpeed notes the model's data type alone, also for its fp32 and integer bookkeeping.
    let may_be_bookkeeping =
        operator.precision() == Some(DataType::FP32) && !work.is_some_and(Work::is_matrix);
    let precision_agrees = stored.precision().is_some()
        || operator.precision().is_none_or(|precision| precision == record.precision)
        || may_be_bookkeeping;
    let core_agrees = operator.core.is_empty() || stored.core.is_empty() || operator.core == stored.core;
    let outputs_agree =
        operator.outputs.is_empty() || stored.outputs.is_empty() || agree(&operator.outputs, &stored.outputs);
    precision_agrees && core_agrees && outputs_agree && agree(&operator.inputs, &stored.inputs)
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
    let timed: Vec<(&Work, f64)> = known
        .iter()
        .filter_map(|known| Some((known.work.as_ref()?, known.record.duration_us.max(SHORTEST_US))))
        .collect();
    // The shortest operator is all launch if it is tiny; otherwise a launch is lost in the rest.
    let tiny = timed.iter().filter(|(work, _)| work.bytes <= TINY_BYTES);
    let launch_us = tiny.map(|(_, us)| *us).reduce(f64::min).unwrap_or(0.0);
    // A fill reads nothing, and its rate says little of any other operator's.
    let has_others = timed.iter().any(|(work, _)| !work.is_matrix() && !work.is_fill());
    let curve = |is_matrix: bool| {
        let of_unit =
            timed.iter().filter(|(work, _)| work.is_matrix() == is_matrix && !(work.is_fill() && has_others));
        Curve::fit(&of_unit.map(|(work, us)| (work.size(), *us)).collect::<Vec<_>>(), launch_us)
    };
    (curve(true), curve(false))
}

/// The same shapes, and the same data types where both are known. Absent operands at the end do not count.
fn agree(one: &[Tensor], other: &[Tensor]) -> bool {
    let absent = Tensor::default();
    (0..one.len().max(other.len())).all(|index| {
        let (a, b) = (one.get(index).unwrap_or(&absent), other.get(index).unwrap_or(&absent));
        a.shape == b.shape && a.data_type.zip(b.data_type).is_none_or(|(a, b)| a == b)
    })
}
