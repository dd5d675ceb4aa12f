//! Launch scripts, judged by what real bash passes to a stand-in launcher.

mod applying;
mod bash;
mod command;
mod confinement;
mod counts;
mod early_captures;
mod known_text;
mod meanings;
mod reading;
mod relocating;
mod same_job;
mod samples;
mod settling;
mod trials;
