//! The agent's own Python, compiled into the library.

use crate::interpreter::signals;

macro_rules! embedded {
    ($($module:literal => $file:literal,)* ; $($part:literal,)*) => {
        /// The source of an embedded module.
        pub fn source(module: &str) -> Option<&'static str> {
            Some(match module {
                $($module => include_str!(concat!("../../python/profile_agent/", $file)),)*
                $(concat!("_profile_agent.", $part) => {
                    include_str!(concat!("../../python/profile_agent/_runtime/", $part, ".py"))
                })*
                "_profile_agent.signals" => signals::SOURCE,
                _ => return None,
            })
        }
    };
}

embedded! {
    "profile_agent" => "__init__.py",
    "profile_agent._library" => "_library.py",
    "_profile_agent" => "_runtime/__init__.py",
    ;
    "accelerator",
    "agent",
    "arguments",
    "blocks",
    "calls",
    "collectives",
    "facts",
    "holdings",
    "hooks",
    "loaders",
    "megatron",
    "memory",
    "models",
    "operators",
    "patches",
    "peaks",
    "phase",
    "regions",
    "steps",
    "tracers",
    "tree",
    "weak",
}
