//! Time and memory to merge a large run: 10 steps of 32 blocks and 8 micro-batches on every rank.

use std::path::Path;
use std::time::Instant;

use profile_agent_core::capture::*;
use profile_agent_core::profile;

const STEPS: u64 = 10;
const BLOCKS: u32 = 32;
const MICRO_BATCHES: u64 = 8;

fn write_rank(folder: &Path, rank: u32, world_size: u32) -> std::io::Result<()> {
    let mut writer = Writer::create(folder, &Header { rank, world_size, ..Header::default() }, MAX_BYTES)?;
    let shapes = Some(vec![TensorShape { shape: vec![4096, 1, 8192], dtype: "bfloat16".into() }]);
    for id in 0..BLOCKS {
        writer.record(Record::Module(&Module {
            id,
            path: format!("decoder.layers.{id}"),
            class: "TransformerLayer".into(),
            kind: Some(ModuleKind::Layer),
            input_shapes: shapes.clone(),
            output_shapes: shapes.clone(),
            ..Module::default()
        }))?;
    }
    let (mut clock_ns, mut noise) = (0, u64::from(rank));
    for index in 0..STEPS {
        for pass in (0..MICRO_BATCHES).flat_map(|_| [Pass::Forward, Pass::Backward]) {
            for module in 0..BLOCKS {
                noise = noise.wrapping_mul(6364136223846793005).wrapping_add(1);
                let duration_ns = 9_000_000 + (noise >> 46);
                clock_ns += duration_ns;
                writer.call(&Call {
                    module,
                    pass,
                    start_ns: clock_ns,
                    duration_ns,
                    entry_bytes: Some(40 << 30),
                    change_bytes: Some(300 << 20),
                    peak_bytes: Some(500 << 20),
                    reserved_growth_bytes: Some(0),
                    prior_peak_bytes: Some(200 << 20),
                    ..Call::default()
                })?;
            }
        }
        writer.record(Record::Step(&Step { index, ..Step::default() }))?;
    }
    writer.record(Record::Closed)?;
    writer.flush()
}

fn peak_resident() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse().ok());
    kib.map_or("unknown".into(), |kib: u64| format!("{} MiB", kib / 1024))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("Merging captures (goal: 4,096 ranks in 5 s and 500 MiB, linear in the ranks)");
    for ranks in [410, 4096] {
        let folder = tempfile::tempdir()?;
        (0..ranks).try_for_each(|rank| write_rank(folder.path(), rank, ranks))?;
        let start = Instant::now();
        let runs = profile::load(&[folder.path().to_owned()])?.runs;
        let groups = profile::groups(&runs[0].stages()[&0]);
        let seconds = start.elapsed().as_secs_f64();
        let calls = groups[0].forward_ns.map_or(0, |ns| ns.n);
        let each_ms = 1e3 * seconds / f64::from(ranks);
        println!(
            "  {ranks:5} ranks, {calls} forwards: {seconds:.2} s, {each_ms:.2} ms a rank, {}",
            peak_resident()
        );
    }
    Ok(())
}
