//! What a trainer says about its model and layout.

use profile_agent_core::capture::Job;
use profile_agent_core::job::{Arguments, Dimension, Layout};
use serde_json::{Map, Value, json};

use super::{Error, Reply, in_session, parse_object};

/// The key of a description that is read and not stored, since it may hold paths and secrets.
const COMMAND_LINE: &str = "command_line";

pub fn describe_job(json: &str) -> Reply {
    let description = parse_object("the description", json)?;
    in_session(|session| {
        let mut reply = Ok(());
        session.describe_job(|job| {
            reply = with_description(job, &description).map(|described| *job = described)
        })?;
        Ok(reply)
    })
}

fn with_description(job: &Job, description: &Map<String, Value>) -> Reply<Job> {
    let mut merged = match description.get(COMMAND_LINE) {
        Some(words) => json!(with_command_line(job, words).map_err(Error::Config)?),
        None => json!(job),
    };
    // One value at a time, so that an error can name its key.
    for (key, value) in description.iter().filter(|(key, _)| *key != COMMAND_LINE) {
        let leaves: Vec<_> = match value {
            Value::Object(part) => part.iter().map(|(inner, value)| (Some(inner), value)).collect(),
            _ => vec![(None, value)],
        };
        for (inner, value) in leaves.into_iter().filter(|(_, value)| !value.is_null()) {
            let name = inner.map_or_else(|| key.clone(), |inner| format!("{key}.{inner}"));
            merged = with_value(merged, key, inner, value)
                .map_err(|cause| Error::Config(format!("{name}: {cause}")))?;
        }
    }
    let mut job: Job = serde_json::from_value(merged).map_err(|error| Error::Config(error.to_string()))?;
    job.switches = job.switches.iter().collect::<Arguments>().for_capture().words();
    check(&job).map_err(Error::Config)?;
    Ok(job)
}

/// The job with all that Megatron's flags say of it.
fn with_command_line(job: &Job, words: &Value) -> Result<Job, String> {
    let words: Vec<String> =
        serde_json::from_value(words.clone()).map_err(|error| format!("{COMMAND_LINE}: {error}"))?;
    let arguments = Arguments::from_command_line(words);
    let layout =
        arguments.layout(None).map_err(|flag| format!("{COMMAND_LINE}: {flag} has no valid value"))?;
    // No flag gives the data-parallel size.
    let dp = job.layout.as_ref().map_or(1, |earlier| earlier.dp);
    Ok(Job {
        model: arguments.model().or(&job.model),
        layout: Some(Layout { dp, ..layout }),
        global_batch_size: arguments.global_batch_size().or(job.global_batch_size),
        switches: arguments.words(),
        has_command_line: true,
        trainers: Some(arguments.trainers()),
        ..job.clone()
    })
}

fn with_value(mut job: Value, key: &str, inner: Option<&String>, value: &Value) -> Result<Value, String> {
    match inner {
        Some(inner) if job[key].is_object() || job[key].is_null() => job[key][inner] = value.clone(),
        Some(_) => return Err(format!("{key} is not an object")),
        None => job[key] = value.clone(),
    }
    // A key that a `Job` does not have is lost on the way through one. So is the number of recomputed
    // layers, until `recompute` comes too.
    let read = json!(serde_json::from_value::<Job>(job.clone()).map_err(|error| error.to_string())?);
    let kept = inner.map_or(&read[key], |inner| &read[key][inner]);
    let is_count = key == "layout" && inner.is_some_and(|inner| inner == "recompute_layers");
    if kept.is_null() && !is_count { Err("no such key".into()) } else { Ok(job) }
}

fn check(job: &Job) -> Result<(), String> {
    let Some(layout) = &job.layout else { return Ok(()) };
    // A micro-batch size of 0 says that it is not known.
    if let Some(size) = Dimension::sizes().find(|&size| size != Dimension::Mbs && layout.get(size) == 0) {
        return Err(format!("layout.{} must be 1 or more", size.about().key));
    }
    if job.stage >= layout.pp {
        return Err(format!("stage {} is not one of {} stages counted from 0", job.stage, layout.pp));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn described(job: &Job, description: Value) -> Reply<Job> {
        with_description(job, description.as_object().unwrap())
    }

    #[test]
    fn later_descriptions_add_to_earlier_ones() {
        let first = described(
            &Job::default(),
            json!({"layout": {"pp": 2, "recompute_layers": 3, "recompute": true}, "stage": 1}),
        );
        let second = json!({"layout": {"mbs": 4}, "model": {"hidden_size": 64, "name": null}});
        let job = described(&first.unwrap(), second).unwrap();
        let layout = job.layout.unwrap();
        assert_eq!((layout.pp, layout.mbs, layout.recompute.count()), (2, 4, Some(3)));
        assert_eq!((job.stage, job.model.hidden_size), (1, Some(64)));
    }

    #[test]
    fn a_command_line_gives_the_job_and_leaves_no_path_or_secret() {
        let words = "--num-layers 8 --noop-layers 7 --pipeline-model-parallel-size 2 --load /home/ckpt \
                     --stage dpo --api-key hunter2";
        let words: Vec<&str> = words.split_whitespace().collect();
        let job = described(&Job::default(), json!({"command_line": words, "layout": {"dp": 4}})).unwrap();
        let layout = job.layout.unwrap();
        assert_eq!((job.model.num_layers, layout.dp, layout.num_layer_list), (Some(7), 4, vec![4, 3]));
        assert_eq!(job.switches[3..], ["--stage=dpo", "--api-key"]);
    }

    #[test]
    fn an_error_names_its_key() {
        for (description, key) in [
            (json!({"modle": {"name": "x"}}), "modle.name: no such key"),
            (json!({"model": {"hidden_size": "wide"}}), "model.hidden_size: invalid type"),
            (json!({"stage": {"a": 1}}), "stage is not an object"),
            (json!({"command_line": ["--num-layers", "x"]}), "--num-layers has no valid value"),
            (json!({"stage": -1}), "stage: invalid value"),
        ] {
            let Err(Error::Config(message)) = described(&Job::default(), description) else {
                panic!("{key}")
            };
            assert!(message.contains(key), "{message}");
        }
    }
}
