//! A result in a lead's units, and against the script that it came from.

use serde_json::json;

use super::*;

const SEARCH: &str = "search --script train.sh --device 910b2 --cp 1 --vpp 1 --micro-batch-size 1";

fn desk(further_flags: &str) -> Desk {
    let desk = Desk::new();
    desk.write("train.sh", llama_script(&format!("--use-distributed-optimizer {further_flags}")));
    desk
}

fn said(desk: &Desk, words: &str) -> String {
    let output = desk.run(words);
    assert!(output.status.success(), "{words}: {output:?}");
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn the_figures_follow_from_the_step() {
    let desk = desk("--train-samples 64000");
    let result = &desk.results("simulate --script train.sh --device 910b2 --nodes 2")[0];
    let step_s = number(&result["time_ms"]) / 1000.0;
    // Six operations for each weight outside the embedding, and the causal half of attention.
    let weights = 32.0 * 4096.0 * (4.0 * 4096.0 + 3.0 * 11008.0) + 4096.0 * 32000.0;
    let flops_a_token = 6.0 * weights + 6.0 * 32.0 * 4096.0 * 4096.0;
    let tflops = flops_a_token * 64.0 * 4096.0 / 16.0 / step_s / 1e12;
    assert!((number(&result["tflops_per_device"]) / tflops - 1.0).abs() < 0.005, "{result}");
    assert!((number(&result["mfu"]) * 354.0 / tflops - 1.0).abs() < 0.005, "{result}");
    assert_close(&result["days"], &(1000.0 * step_s / 86400.0).into());
    assert_close(&result["device_hours"], &(16.0 * 1000.0 * step_s / 3600.0).into());
    let longer = &desk.results("simulate --script train.sh --train-tokens 1T")[0];
    assert_eq!(longer["training_steps"], 3_814_698);
}

#[test]
fn a_gain_is_the_ratio_of_the_steps_and_surer_than_either() {
    let desk = desk("");
    let document = desk.json(&format!("{SEARCH} --top all"));
    let own = &document["original"];
    assert_eq!((&own["gain"]["interval"], &own["flag_changes"]), (&json!([1.0, 1.0]), &json!([])));
    let width = |interval: &Value| number(&interval[1]) / number(&interval[0]);
    for result in document["results"].as_array().unwrap() {
        let gain = &result["gain"];
        assert_close(&gain["ratio"], &(number(&own["time_ms"]) / number(&result["time_ms"])).into());
        assert!(
            (number(&gain["interval"][0])..=number(&gain["interval"][1])).contains(&number(&gain["ratio"]))
        );
        assert_eq!(gain["basis"], "predicted");
    }
    let like_own =
        "simulate --script train.sh --device 910b2 --tp 1 --pp 2 --dist-opt 1 --recompute-layers 1";
    let near = &desk.results(like_own)[0];
    assert!(width(&near["gain"]["interval"]) < width(&near["time_interval_ms"]).sqrt(), "{near}");
    let tight = desk.json(&format!("{SEARCH} --memory-limit 25000"));
    assert!(tight["original"]["fits"] == false && tight["results"][0]["gain"].is_null());
}

#[test]
fn the_diff_is_what_script_apply_writes() {
    let desk = desk("--overlap-grad-reduce --overlap-param-gather");
    let before = desk.json("script show train.sh")["flags"].clone();
    for result in desk.results(&format!("{SEARCH} --top 6")) {
        desk.text(&format!("script apply train.sh {} -o new.sh", result["flags"].as_str().unwrap()));
        let mut flags = before.as_object().unwrap().clone();
        for change in result["flag_changes"].as_array().unwrap() {
            let name = change["name"].as_str().unwrap().to_owned();
            match change["to"].as_str() {
                Some(value) if !name.starts_with("--") => {
                    assert!(
                        fs::read_to_string(desk.path("new.sh")).unwrap().contains(&format!("{name}={value}"))
                    );
                }
                Some("") => drop(flags.insert(name, true.into())),
                Some(value) => drop(flags.insert(name, value.into())),
                None => assert!(flags.remove(&name).is_some()),
            }
        }
        assert_eq!(desk.json("script show new.sh")["flags"], Value::Object(flags), "{result}");
    }
}

#[test]
fn every_command_says_what_changes_and_what_becomes_of_the_checkpoint() {
    let desk = desk("--load \"$(latest)\" --ckpt-format torch --train-iters 10");
    let job = "--script train.sh --device 910b2 --tp 2 --pp 2 --cp 1 --vpp 1 --micro-batch-size 1";
    for command in ["simulate", "search", "next"] {
        let text = desk.text(&format!("{command} {job}"));
        let lines =
            ["- --tensor-model-parallel-size 1", "+ --tensor-model-parallel-size 2", "must be converted"];
        for expected in
            lines.into_iter().chain(["\nscript ", "MFU", "TFLOP/s", "device-hours", "nothing measured"])
        {
            assert!(text.contains(expected), "{expected} in {text}");
        }
    }
    assert_eq!(desk.json(&format!("next {job}"))["best"]["checkpoint"]["outcome"], "must_convert");
    let document = desk.json(&format!("search {job} --html plan.html"));
    assert_eq!(document["original"]["checkpoint"]["outcome"], "unchanged");
    let page = fs::read_to_string(desk.path("plan.html")).unwrap();
    let first_headline = page.split("<strong>").nth(1).unwrap();
    assert!(first_headline.starts_with("Nothing has been measured") && page.contains("must be converted"));

    let text = desk.text(&format!("{SEARCH} --top all --tp 1 --pp 2,4 --gbs 256"));
    let results = desk.results(&format!("{SEARCH} --top all --tp 1 --pp 2,4 --gbs 256"));
    let rank =
        1 + results.iter().position(|result| result["checkpoint"]["outcome"] != "must_convert").unwrap();
    assert_eq!(text.contains(&format!("Without converting the checkpoint: #{rank},")), rank > 1, "{text}");

    desk.edit("train.sh", "--ckpt-format torch", "--ckpt-format torch --enable-hf2mg-convert");
    let text = said(&desk, &format!("search {job}"));
    assert!(text.contains("as it starts") && !text.contains("must be converted"), "{text}");
}

#[test]
fn a_layout_fits_exactly_when_its_need_is_within_the_limit() {
    let desk = desk("");
    let needed = number(&desk.results("simulate --script train.sh")[0]["needed_mib"]);
    for (limit, fits) in [(needed.ceil(), true), (needed.ceil() - 1.0, false)] {
        let document = desk.json(&format!("{SEARCH} --top all --memory-limit {limit}"));
        let next = desk.json(&format!("next --script train.sh --cp 1 --vpp 1 --memory-limit {limit}"));
        let own = desk.results(&format!("simulate --script train.sh --memory-limit {limit}"));
        assert_eq!(own[0]["fits"], fits);
        let lists = [&document["results"], &next["candidates"]].map(|list| list.as_array().unwrap());
        for result in lists.into_iter().flatten().chain([&document["original"]]) {
            assert_eq!(result["fits"], number(&result["needed_mib"]) <= limit, "{result}");
        }
    }
}

#[test]
fn no_share_passes_the_whole() {
    let desk = desk("");
    let text =
        desk.text(&format!("{SEARCH} --nodes 2 --top all --why tp=16,recompute=1 --why pp=16,recompute=1"));
    for before in text.split('%').map(|before| before.rsplit([' ', '(', '\n']).next().unwrap()) {
        assert!(
            before.parse::<f64>().is_err() || before.parse::<f64>().unwrap() <= 100.0,
            "{before}% in {text}"
        );
    }
    // A run that was faster than the named device can be shows that it ran on another.
    let header = "num_layers,hidden_size,ffn_hidden_size,num_attention_heads,vocab_size,seq_length,swiglu,\
                  untied_embeddings,flash_attention,devices,devices_per_node,global_batch_size,tp,sp,pp,dp,\
                  micro_batch_size,dist_opt,recompute,step_ms";
    desk.write(
        "runs.csv",
        format!("{header}\n32,4096,11008,32,32000,4096,1,1,1,8,8,64,1,0,2,4,1,1,0,3000\n"),
    );
    let mfu = |device| {
        desk.results(&format!("predict runs.csv --runs runs.csv --device {device}"))[0]["mfu"].clone()
    };
    assert!(mfu("h20").is_null() && number(&mfu("h100")) < 0.6);
}

#[test]
fn a_set_that_the_script_overrides_warns() {
    let desk = desk("--seed $SEED --lr $LR");
    desk.edit("train.sh", "torchrun", "SEED=1\nLR=${LR:-0.1}\nexport PATH=/opt:$PATH\nN=2\ntorchrun");
    let given = "--set SEED=7 --set LR=0.5 --set PATH=/bin --set N=2 --set OTHER=1";
    for command in [
        "simulate --script train.sh",
        "script show train.sh",
        "script apply train.sh --tp 1 --pp 4 -o new.sh",
    ] {
        let text = said(&desk, &format!("{command} {given}"));
        assert!(text.contains("train.sh:2: the script overrides --set SEED=7 with SEED=1"), "{text}");
        assert_eq!(text.matches("overrides").count(), 1, "{text}");
    }
}
