//! Launch scripts, judged by what real bash passes to a stand-in launcher.

mod applying;
mod bash;
mod command;
mod confinement;
mod counts;
mod known_text;
mod reading;
mod relocating;
mod samples;
mod settling;
mod trials;
