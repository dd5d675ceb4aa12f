//! A run as a timeline in the Trace Event format, which Perfetto opens.

use std::io::Write;

use anyhow::Result;
use profile_agent_core::capture::{Capture, ModuleKind, StepKind};
use profile_agent_core::profile::Run;
use serde_json::{Value, json};

use profile_agent_core::profile::levels::{self, Level};
use profile_agent_core::profile::timeline::{StepView, end_ns, module_name};

struct Slice {
    name: String,
    category: &'static str,
    start_ns: u64,
    /// `None` for something whose length is not known.
    end_ns: Option<u64>,
    arguments: Value,
}

struct TraceWriter<'a> {
    out: &'a mut dyn Write,
    is_first: bool,
    /// Tracks so far. Numbered across ranks, since viewers take a thread's id to be unique.
    tracks: u64,
}

/// Writes the ranks that `wanted` accepts.
pub fn write(run: &Run, wanted: &dyn Fn(u32) -> bool, out: &mut dyn Write) -> Result<()> {
    write!(out, "{{\"displayTimeUnit\":\"ms\",\"traceEvents\":[")?;
    // Above every rank's process id.
    let tracks = run.ranks.iter().map(|rank| u64::from(rank.header.rank) + 1).max().unwrap_or(0);
    let (mut events, origin_ns) = (TraceWriter { out, is_first: true, tracks }, run.started_unix_ns());
    for rank in run.ranks.iter().filter(|rank| wanted(rank.header.rank)) {
        let offset_ns = if run.is_timed() { rank.header.started_unix_ns - origin_ns } else { 0 };
        events.rank(&rank.calls()?, offset_ns)?;
    }
    Ok(writeln!(events.out, "\n]}}")?)
}

impl TraceWriter<'_> {
    fn add(&mut self, event: &Value) -> Result<()> {
        let separator = if std::mem::take(&mut self.is_first) { "" } else { "," };
        Ok(write!(self.out, "{separator}\n{event}")?)
    }

    fn rank(&mut self, capture: &Capture, offset_ns: u64) -> Result<()> {
        let header = &capture.header;
        // Perfetto keeps process 0 for the kernel.
        let pid = u64::from(header.rank) + 1;
        let us = |ns: u64| offset_ns.saturating_add(ns) as f64 / 1e3;
        let caution = if header.is_timed() { "" } else { ", rehearsed: the axis counts events, not time" };
        for (name, arguments) in [
            (
                "process_name",
                json!({"name": format!("rank {} (stage {}){caution}", header.rank, capture.job.stage)}),
            ),
            ("process_labels", json!({"labels": header.host})),
            ("process_sort_index", json!({"sort_index": header.rank})),
        ] {
            self.add(&json!({"ph": "M", "pid": pid, "name": name, "args": arguments}))?;
        }
        // A whole model's backward begins just after its last block's, so the two would not nest.
        let tracks = [
            ("steps", steps(capture).into_iter().chain(calls(capture, true)).collect(), true),
            ("modules", calls(capture, false).collect(), true),
            ("collectives", collectives(capture), false),
        ];
        for (name, slices, may_nest) in tracks {
            for lane in lanes(slices, may_nest) {
                self.tracks += 1;
                let tid = self.tracks;
                self.add(&json!({"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": name}}))?;
                for Slice { name, category, start_ns, end_ns, mut arguments } in lane {
                    if let Some(arguments) = arguments.as_object_mut() {
                        arguments.retain(|_, value| !value.is_null());
                    }
                    let mut event = json!({
                        "ph": "X", "pid": pid, "tid": tid, "ts": us(start_ns), "name": name, "cat": category, "args": arguments,
                    });
                    match end_ns {
                        Some(end_ns) => event["dur"] = json!((end_ns - start_ns) as f64 / 1e3),
                        None => (event["ph"], event["s"]) = (json!("i"), json!("t")),
                    }
                    self.add(&event)?;
                }
            }
        }
        let counter = |name, ns, bytes| json!({"ph": "C", "pid": pid, "ts": us(ns), "name": name, "args": {"bytes": bytes}});
        for view in StepView::all(capture) {
            // A timed step has a peak, but nothing that places it.
            let is_placed = |level: &Level| view.calls().next().is_some() || level.at_ns == view.span_ns().1;
            for level in levels::curve(&view).into_iter().filter(is_placed) {
                self.add(&counter("allocated memory", level.at_ns, level.bytes))?;
            }
            let reserved = view.step.and_then(|step| step.reserved_bytes);
            let used = view.step.and_then(|step| Some(step.device?.used_bytes));
            for (name, bytes) in [("reserved memory", reserved), ("device memory", used)] {
                bytes.map(|bytes| self.add(&counter(name, view.span_ns().1, bytes))).transpose()?;
            }
        }
        Ok(())
    }
}

fn steps(capture: &Capture) -> Vec<Slice> {
    let mut slices = Vec::new();
    for step in &capture.steps {
        let end = step.start_ns.saturating_add(step.duration_ns);
        let optimizer_ms = step.optimizer_ns.filter(|_| capture.header.is_timed()).map(|ns| ns as f64 / 1e6);
        slices.push(Slice {
            name: format!(
                "step {}{}",
                step.index,
                if step.kind == StepKind::Timed { " (timed)" } else { "" }
            ),
            category: "step",
            start_ns: step.start_ns,
            end_ns: Some(end),
            arguments: json!({
                "optimizer_ms": optimizer_ms, "peak_bytes": step.peak_bytes, "skipped": step.skipped,
            }),
        });
        // Only there is the optimizer known to end the step.
        if let Some(ns) =
            step.optimizer_ns.filter(|_| capture.job.step_source.as_deref() == Some("optimizer"))
        {
            let (name, arguments) = ("optimizer".into(), json!({"peak_bytes": step.optimizer_peak_bytes}));
            slices.push(Slice {
                name,
                category: "optimizer",
                start_ns: end.saturating_sub(ns),
                end_ns: Some(end),
                arguments,
            });
        }
    }
    if let Some(failure) = &capture.out_of_memory {
        // The capture has no time for it: it came after everything else in its step.
        let before =
            StepView::all(capture).filter(|view| view.step.is_none_or(|step| step.index <= failure.step));
        slices.push(Slice {
            name: "out of memory".into(),
            category: "failure",
            start_ns: before.last().map_or(0, |view| view.span_ns().1),
            end_ns: None,
            arguments: json!({"module": failure.module, "message": failure.message}),
        });
    }
    slices
}

/// The calls of whole models, or those of their parts.
fn calls(capture: &Capture, of_roots: bool) -> impl Iterator<Item = Slice> {
    let is_root = |id| capture.modules.get(&id).is_some_and(|module| module.kind == Some(ModuleKind::Root));
    capture.calls.iter().filter(move |(_, call)| is_root(call.module) == of_roots).map(|(_, call)| Slice {
        name: format!("{} {}", module_name(capture, call.module), call.pass.name()),
        category: call.pass.name(),
        start_ns: call.start_ns,
        end_ns: Some(end_ns(call)),
        arguments: json!({
            "module": module_name(capture, call.module), "micro_batch": call.micro_batch,
            "change_bytes": call.change_bytes, "peak_bytes": call.peak_bytes,
        }),
    })
}

fn collectives(capture: &Capture) -> Vec<Slice> {
    let slices = capture.collectives.iter().map(|(_, call)| Slice {
        name: call.kind.clone(),
        category: "collective",
        start_ns: call.start_ns,
        end_ns: call.duration_ns.map(|ns| call.start_ns.saturating_add(ns)),
        arguments: json!({
            "module": call.module.map(|id| module_name(capture, id)), "bytes": call.bytes,
            "group_size": call.group_size, "peer": call.peer, "asynchronous": call.asynchronous,
        }),
    });
    slices.collect()
}

/// Slices of one track must nest or be apart, so one that overlaps another goes to a further track.
fn lanes(mut slices: Vec<Slice>, may_nest: bool) -> Vec<Vec<Slice>> {
    slices.sort_by_key(|slice| (slice.start_ns, u64::MAX - slice.end_ns.unwrap_or(0)));
    // Each with the ends of its open slices.
    let mut lanes: Vec<(Vec<Slice>, Vec<u64>)> = Vec::new();
    for slice in slices {
        let end = slice.end_ns.unwrap_or(slice.start_ns);
        let has_room = |(_, open): &mut (Vec<Slice>, Vec<u64>)| {
            while open.pop_if(|outer| *outer <= slice.start_ns).is_some() {}
            open.last().is_none_or(|&outer| may_nest && end <= outer)
        };
        let place = lanes.iter_mut().position(has_room).unwrap_or(lanes.len());
        lanes.resize_with(lanes.len().max(place + 1), Default::default);
        lanes[place].0.push(slice);
        lanes[place].1.push(end);
    }
    lanes.into_iter().map(|(slices, _)| slices).collect()
}
