//! `include/profile_agent.h` is what `src/ffi` generates.

use std::{env, fs};

use cbindgen::{Builder, Config};

#[test]
fn the_header_has_not_drifted() {
    const HEADER: &str = "include/profile_agent.h";
    let builder = Builder::new().with_config(Config::from_file("cbindgen.toml").unwrap());
    let sources = ["src/ffi/types.rs", "src/ffi/calls.rs", "src/ffi/status.rs"];
    let mut generated = Vec::new();
    sources.iter().fold(builder, Builder::with_src).generate().unwrap().write(&mut generated);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(HEADER, &generated).unwrap();
    }
    let committed = fs::read(HEADER).unwrap();
    assert!(committed == generated, "{HEADER} is out of date: run UPDATE_HEADER=1 cargo test --test header");
}
