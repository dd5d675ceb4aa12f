//! The variables that Slurm sets from a script's `#SBATCH` lines.

use profile_agent_shell::Document;

pub const NODES: &str = "SLURM_NNODES";
pub const TASKS: &str = "SLURM_NTASKS";
pub const TASKS_PER_NODE: &str = "SLURM_NTASKS_PER_NODE";
pub const GPUS_ON_NODE: &str = "SLURM_GPUS_ON_NODE";
const DIRECTIVE: &str = "#SBATCH";

pub fn is_batch_script(document: &Document) -> bool {
    document.whole().contains(DIRECTIVE)
}

/// The counts among them. `options` are those of `sbatch` itself, which overrule the script's.
pub fn job_variables(script: &str, options: &[String]) -> Vec<(String, String)> {
    let mut words = directive_words(script);
    words.extend(options.iter().map(String::as_str));
    let text = |long: &str, short: Option<&str>| last_value(&words, long, short);
    let count = |long: &str, short: Option<&str>| text(long, short)?.parse::<u32>().ok();
    // A type may come before the number, as in `a100:4`.
    let gpus = |value: &str| value.rsplit(':').next()?.parse::<u32>().ok();

    let tasks_per_node = count("--ntasks-per-node", None).or(count("--tasks-per-node", None));
    let stated_tasks = count("--ntasks", Some("-n"));
    let nodes = match text("--nodes", Some("-N")) {
        Some(range) => range
            .split_once('-')
            .filter(|(least, most)| least == most)
            .map_or(range, |(least, _)| least)
            .parse()
            .ok(),
        None => {
            stated_tasks.zip(tasks_per_node.filter(|each| *each > 0)).map(|(all, each)| all.div_ceil(each))
        }
    };
    let tasks = stated_tasks.or_else(|| nodes?.checked_mul(tasks_per_node?));
    let gpus_per_node = text("--gpus-per-node", None);
    let gpus_per_task = text("--gpus-per-task", None);
    let all_gpus = text("--gpus", Some("-G"));
    let generic_gpus =
        text("--gres", None).and_then(|list| list.split(',').find(|resource| resource.starts_with("gpu:")));
    let gpus_on_node = (gpus_per_node.or(generic_gpus).and_then(gpus))
        .or_else(|| gpus(gpus_per_task?)?.checked_mul(tasks_per_node?))
        .or_else(|| gpus(all_gpus?).filter(|_| nodes == Some(1)));

    let counts = [
        (NODES, nodes),
        ("SLURM_JOB_NUM_NODES", nodes),
        (TASKS, tasks),
        ("SLURM_NPROCS", tasks),
        (TASKS_PER_NODE, tasks_per_node),
        ("SLURM_CPUS_PER_TASK", count("--cpus-per-task", Some("-c"))),
        (GPUS_ON_NODE, gpus_on_node),
    ];
    // Slurm passes these on as they are written.
    let texts = [
        ("SLURM_GPUS_PER_NODE", gpus_per_node),
        ("SLURM_GPUS_PER_TASK", gpus_per_task),
        ("SLURM_GPUS", all_gpus),
    ];
    let counts = counts.into_iter().filter_map(|(name, count)| Some((name.to_owned(), count?.to_string())));
    counts
        .chain(texts.into_iter().filter_map(|(name, text)| Some((name.to_owned(), text?.to_owned()))))
        .collect()
}

/// The directives count up to the first command.
fn directive_words(script: &str) -> Vec<&str> {
    let header = script.lines().map(str::trim).take_while(|line| line.is_empty() || line.starts_with('#'));
    let options = header.filter_map(|line| line.strip_prefix(DIRECTIVE)?.split('#').next());
    options.flat_map(str::split_whitespace).collect()
}

/// Reads `--nodes=4`, `--nodes 4`, `-N 4` and `-N4`.
fn last_value<'w>(words: &[&'w str], long: &str, short: Option<&str>) -> Option<&'w str> {
    let value_at = |at: usize| {
        let word = words[at];
        if word == long || Some(word) == short {
            return words.get(at + 1).copied();
        }
        word.strip_prefix(long).and_then(|rest| rest.strip_prefix('=')).or_else(|| word.strip_prefix(short?))
    };
    (0..words.len()).rev().find_map(value_at).map(|value| value.trim_matches(['"', '\'']))
}
