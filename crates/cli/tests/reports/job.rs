//! A made-up job with round figures.
//!
//! Each of three modules takes 10 ms forward, of which 2 are an all-reduce, and 20 ms backward. It keeps
//! 100 MiB, and needs 50 MiB more while it runs. A step begins with 5 ms of nothing and 400 MiB, 100 of them
//! parameters. It ends with two transfers that together cover 15 ms, and 10 ms of optimizer: 120 ms in all.

use std::path::Path;

use profile_agent_core::capture::{self, *};

pub const MS: u64 = 1_000_000;
pub const MIB: u64 = 1 << 20;
pub const MARKUP: &str = "</script><img src=x onerror=alert(1)>";
pub const FORMULA: &str = "=cmd()";

#[derive(Clone)]
pub struct Job {
    pub ranks: u32,
    pub names: [&'static str; 3],
    /// Module steps, and as many timed ones.
    pub steps: u64,
    pub started_s: u64,
    /// The factor on a module's times, by rank, step and module.
    pub pace: fn(u32, u64, u32) -> f64,
    pub kept_mib: [u64; 3],
    /// It runs out of memory in its third module's first forward.
    pub fails: bool,
}

impl Default for Job {
    fn default() -> Self {
        let names = ["layers.0", "layers.1", "head"];
        Self {
            ranks: 1,
            names,
            steps: 6,
            started_s: 1,
            pace: |_, _, _| 1.0,
            kept_mib: [100; 3],
            fails: false,
        }
    }
}

impl Job {
    pub fn write(&self, folder: &Path) {
        std::fs::create_dir_all(folder).unwrap();
        (0..self.ranks).for_each(|rank| self.write_rank(folder, rank).unwrap());
    }

    fn write_rank(&self, folder: &Path, rank: u32) -> std::io::Result<()> {
        let header = Header {
            launch_id: format!("job{}", self.started_s),
            started_unix_ns: self.started_s * 1000 * MS + u64::from(rank) * MS,
            rank,
            world_size: self.ranks,
            ..Header::default()
        };
        let mut writer = Writer::create(folder, &header, 1 << 20)?;
        writer
            .record(Record::Job(&capture::Job { parameter_bytes: Some(100 * MIB), ..Default::default() }))?;
        for (id, name) in (0..).zip(self.names) {
            let (path, class) = (name.into(), name.into());
            writer.record(Record::Module(&Module { id, path, class, ..Module::default() }))?;
        }
        let mut now = 0;
        for index in 0..2 * self.steps {
            let kind = if index < self.steps { StepKind::Module } else { StepKind::Timed };
            let (start_ns, mut level, mut peak) = (now, 400 * MIB, 0);
            let mut calls = Vec::new();
            let mut collectives = Vec::new();
            now += 5 * MS;
            let passes = [0, 1, 2]
                .map(|id| (id, Pass::Forward))
                .into_iter()
                .chain([2, 1, 0].map(|id| (id, Pass::Backward)));
            for (module, pass) in passes.take(if self.fails { 2 } else { 6 }) {
                let kept = self.kept_mib[module as usize] * MIB;
                let (ms, change, above) = match pass {
                    Pass::Forward => (10.0, kept as i64, kept + 50 * MIB),
                    _ => (20.0, -(kept as i64), 25 * MIB),
                };
                let duration_ns = (ms * (self.pace)(rank, index, module) * MS as f64) as u64;
                let (entry_bytes, change_bytes, peak_bytes) = (Some(level), Some(change), Some(above));
                calls.push(Call {
                    module,
                    pass,
                    start_ns: now,
                    duration_ns,
                    entry_bytes,
                    change_bytes,
                    peak_bytes,
                    ..Call::default()
                });
                if pass == Pass::Forward {
                    collectives.push(Collective {
                        module: Some(module),
                        pass: Some(pass),
                        ..self.collective("all_reduce", now + MS, 2)
                    });
                }
                (peak, level, now) =
                    (peak.max(level + above), level.saturating_add_signed(change), now + duration_ns);
            }
            collectives.extend(
                [("send", now), ("recv", now + 5 * MS)].map(|(kind, start)| Collective {
                    asynchronous: true,
                    ..self.collective(kind, start, 10)
                }),
            );
            now += 25 * MS;
            if kind == StepKind::Module {
                calls.iter().try_for_each(|call| writer.call(call))?;
                collectives.iter().try_for_each(|call| writer.record(Record::Collective(call)))?;
            }
            if self.fails {
                let failure = OutOfMemory { module: Some(self.names[2].into()), ..OutOfMemory::default() };
                writer.record(Record::OutOfMemory(&failure))?;
                return writer.flush();
            }
            writer.record(Record::Step(&Step {
                index,
                kind,
                start_ns,
                duration_ns: now - start_ns,
                optimizer_ns: Some(10 * MS),
                allocated_bytes: Some(level),
                peak_bytes: Some(peak),
                ..Step::default()
            }))?;
        }
        writer.record(Record::Closed)?;
        writer.flush()
    }

    fn collective(&self, kind: &str, start_ns: u64, ms: u64) -> Collective {
        let (kind, duration_ns) = (kind.into(), Some(ms * MS));
        Collective {
            kind,
            group_size: self.ranks,
            bytes: MIB,
            start_ns,
            duration_ns,
            ..Collective::default()
        }
    }
}
