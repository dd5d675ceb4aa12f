//! The Chrome traces of `torch.profiler`.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;

use profile_agent_core::io::{InputError, json_error};
use serde::Deserialize;
use serde_json::Value;

use crate::calls::MAX_DURATION_US;
use crate::operator::{DataType, MAX_ELEMENTS, Operator, Tensor};
use crate::work::Work;

/// They allocate or describe a tensor, and touch no element of it.
const BOOKKEEPING: &str = "alias as_strided as_strided_ detach detach_ empty empty_like empty_strided expand \
    expand_as is_nonzero item lift_fresh narrow new_empty new_empty_strided permute reshape resize_ resolve_conj \
    resolve_neg result_type select set_ slice split split_with_sizes squeeze squeeze_ t to transpose unbind \
    unflatten unsqueeze unsqueeze_ view view_as chunk contiguous flatten _local_scalar_dense _reshape_alias \
    _unsafe_view";
/// They choose another operator to do their work, however long the choosing takes.
const DISPATCHERS: &str = "dropout layer_norm linear matmul relu scaled_dot_product_attention softmax";

#[derive(Deserialize)]
struct Trace<'a> {
    #[serde(rename = "traceEvents", borrow)]
    events: Vec<Event<'a>>,
    #[serde(rename = "deviceProperties", default)]
    devices: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event<'a> {
    #[serde(borrow)]
    cat: Cow<'a, str>,
    #[serde(borrow)]
    name: Cow<'a, str>,
    pid: Value,
    tid: Value,
    ts: Value,
    dur: Value,
    args: Option<Arguments>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    #[serde(rename = "External id", alias = "external id")]
    id: Option<u64>,
    #[serde(rename = "Input Dims")]
    shapes: Value,
    #[serde(rename = "Input type")]
    types: Value,
}

struct Call {
    operator: Operator,
    start_us: f64,
    duration_us: f64,
}

/// Visits each call with its microseconds, and returns the device's name.
pub fn parse(path: &Path, text: &str, mut visit: impl FnMut(Operator, f64)) -> Result<String, InputError> {
    let refuse = |cause: &str| InputError::new(path, cause);
    if text.trim_start().starts_with('[') {
        return Err(refuse(
            "not a trace of torch.profiler; for the Ascend profiler, import the kernel_details.csv beside it",
        ));
    }
    let trace: Trace = serde_json::from_str(text).map_err(|error| {
        let error = json_error(path, &error);
        InputError { cause: format!("not a whole trace of torch.profiler: {}", error.cause), ..error }
    })?;
    let on_gpu = trace.events.iter().any(|event| event.is_kernel() && event.id().is_some());
    let calls =
        if on_gpu { trace.gpu_calls() } else { trace.host_calls() }.map_err(|cause| refuse(&cause))?;
    if calls.is_empty() {
        return Err(refuse("the trace has no operator with shapes: profile with record_shapes=True"));
    }
    let gpu_name = trace.devices.first().and_then(|device| device["name"].as_str()).unwrap_or("GPU");
    calls.into_iter().for_each(|(operator, duration_us)| visit(operator, duration_us));
    Ok(if on_gpu { gpu_name } else { "cpu" }.into())
}

impl Trace<'_> {
    fn operator_events(&self) -> impl Iterator<Item = &Event<'_>> {
        self.events.iter().filter(|event| event.cat == "cpu_op")
    }

    /// Each operator with the time of the kernels that it launched.
    fn gpu_calls(&self) -> Result<Vec<(Operator, f64)>, String> {
        let mut kernel_us = HashMap::<u64, f64>::new();
        for event in self.events.iter().filter(|event| event.is_kernel()) {
            if let Some(id) = event.id() {
                *kernel_us.entry(id).or_default() += event.duration_us()?;
            }
        }
        let call = |event: &Event| Some((event.operator("GPU")?, kernel_us.remove(&event.id()?)?));
        Ok(self.operator_events().filter_map(call).collect())
    }

    fn host_calls(&self) -> Result<Vec<(Operator, f64)>, String> {
        let mut threads = HashMap::<_, Vec<Call>>::new();
        for event in self.operator_events() {
            if let Some(operator) = event.operator("CPU").filter(|operator| does_work(&operator.kind)) {
                let start_us = number(&event.ts).unwrap_or(0.0);
                let call = Call { operator, start_us, duration_us: event.duration_us()? };
                threads.entry((&event.pid, &event.tid)).or_default().push(call);
            }
        }
        let mut calls: Vec<_> = threads.into_values().flat_map(innermost_workers).collect();
        calls.sort_by(|a, b| a.start_us.total_cmp(&b.start_us));
        Ok(calls.into_iter().map(|call| (call.operator, call.duration_us)).collect())
    }
}

impl Call {
    fn end_us(&self) -> f64 {
        self.start_us + self.duration_us
    }

    fn is_matrix(&self) -> bool {
        Work::of(&self.operator).is_some_and(|work| work.is_matrix())
    }
}

fn does_work(kind: &str) -> bool {
    match kind.strip_prefix("aten::") {
        Some(name) => !BOOKKEEPING.split(' ').chain(DISPATCHERS.split(' ')).any(|other| other == name),
        // The rest are custom operators, or autograd's nodes, which have no namespace or its own.
        None => kind.contains("::") && !kind.contains("autograd::"),
    }
}

/// Host operators nest. One that spends most of its time in others gives way to them; any other is
/// taken whole, without those inside it. So no time is counted twice.
fn innermost_workers(mut calls: Vec<Call>) -> Vec<Call> {
    calls.sort_by(|a, b| a.start_us.total_cmp(&b.start_us).then(b.duration_us.total_cmp(&a.duration_us)));
    let is_matrix: Vec<bool> = calls.iter().map(Call::is_matrix).collect();
    let mut inner_us = vec![0.0; calls.len()];
    let mut holds_matrix = vec![false; calls.len()];
    let mut open: Vec<usize> = Vec::new();
    for (index, call) in calls.iter().enumerate() {
        while open.pop_if(|outer| calls[*outer].end_us() <= call.start_us).is_some() {}
        if let Some(&parent) = open.last() {
            inner_us[parent] += call.duration_us;
            holds_matrix[parent] |= is_matrix[index];
        }
        open.push(index);
    }
    let mut workers: Vec<Call> = Vec::new();
    for (index, call) in calls.into_iter().enumerate() {
        let gives_way = if is_matrix[index] {
            holds_matrix[index] && !call.operator.kind.contains("flash")
        } else {
            inner_us[index] > call.duration_us / 2.0
        };
        if !gives_way && workers.last().is_none_or(|last| call.start_us >= last.end_us()) {
            workers.push(call);
        }
    }
    workers
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|value| value.is_finite())
}

impl Event<'_> {
    fn is_kernel(&self) -> bool {
        self.cat.eq_ignore_ascii_case("kernel")
    }

    fn id(&self) -> Option<u64> {
        self.args.as_ref()?.id
    }

    fn duration_us(&self) -> Result<f64, String> {
        number(&self.dur).filter(|us| (0.0..=MAX_DURATION_US).contains(us)).ok_or_else(|| {
            format!("the event {:?} at ts {} has the duration {}", self.name, self.ts, self.dur)
        })
    }

    /// `None` for an event without tensors.
    fn operator(&self, core: &str) -> Option<Operator> {
        let arguments = self.args.as_ref()?;
        let shape = |sizes: &Value| sizes.as_array()?.iter().map(Value::as_u64).collect::<Option<Vec<_>>>();
        let mut inputs = Vec::new();
        for (index, sizes) in arguments.shapes.as_array()?.iter().enumerate() {
            let data_type = arguments.types[index].as_str().and_then(DataType::parse);
            match shape(sizes) {
                Some(shape) => inputs.push(Tensor { shape, data_type }),
                // A list of tensors, whose data types the trace leaves out.
                None => inputs.extend(
                    sizes.as_array()?.iter().filter_map(shape).map(|shape| Tensor { shape, data_type }),
                ),
            }
        }
        while inputs.pop_if(|last| *last == Tensor::default()).is_some() {}
        let is_usable = !inputs.is_empty() && inputs.iter().all(|input| input.elements() <= MAX_ELEMENTS);
        is_usable.then(|| Operator {
            kind: self.name.to_string(),
            core: core.into(),
            inputs,
            outputs: Vec::new(),
        })
    }
}
