//! Compiles the C++ half of the bridge, and sets how the library is linked.

const SOURCES: [&str; 3] = ["cpp/calls.cpp", "cpp/npu.cpp", "cpp/slots.cpp"];

fn main() {
    cxx_build::bridge("src/device/bridge.rs")
        .files(SOURCES)
        .include("cpp")
        .std("c++17")
        .opt_level(2)
        .warnings(true)
        .extra_warnings(true)
        // Not for users, whose compiler may know newer warnings.
        .warnings_into_errors(std::env::var_os("PROFILE_AGENT_STRICT").is_some())
        .compile("profile_agent_bridge");
    println!("cargo::rerun-if-env-changed=PROFILE_AGENT_STRICT");
    println!("cargo::rerun-if-changed=cpp");
    println!("cargo::rerun-if-changed=src/device/bridge.rs");

    // Keeps cxx's own symbols out of the host's namespace.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
    // Hooks, fork handlers and exit handlers point into the library, so dlclose must not unmap it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // Without a soname, a trainer linked by path would remember that path.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libprofile_agent.so");
}
