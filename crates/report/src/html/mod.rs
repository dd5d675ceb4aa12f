//! Reports as one HTML file that needs no network.
//!
//! The words at the top are rendered here. The charts are drawn from a JSON document in the page, by
//! scripts that only ever set users' text as text.

mod collectives;
mod profile;
mod profile_data;
mod profile_findings;
mod step_memory;

use std::path::Path;

use anyhow::{Result, ensure};
use askama::Template;
use base64::Engine;
use profile_agent_core::io::{MAX_TEXT_BYTES, read_text};
use profile_agent_core::units::format_bytes;
use profile_agent_formats::folder::write_file;
use serde_json::Value;
use sha2::{Digest, Sha256};

pub use profile::profile_report;

/// The plan report's name in the folder of a search or a tune.
pub const FILE_NAME: &str = "report.html";
const FINDINGS_SHOWN: usize = 3;

pub struct Finding {
    /// Roughly the share of the step or of the memory that is at stake.
    pub weight: f64,
    pub is_problem: bool,
    pub headline: String,
    pub detail: String,
}

impl Finding {
    pub fn new(weight: f64, headline: String, detail: String) -> Self {
        Self { weight, is_problem: false, headline, detail }
    }

    pub fn problem(self) -> Self {
        Self { is_problem: true, ..self }
    }
}

pub struct KeyFigure {
    pub name: &'static str,
    pub value: String,
    pub remark: String,
}

pub struct Page {
    /// `profile` or `plan`.
    pub kind: &'static str,
    pub title: String,
    pub subtitle: String,
    pub findings: Vec<Finding>,
    pub figures: Vec<KeyFigure>,
    pub notes: Vec<String>,
    pub script: &'static str,
    pub data: Value,
}

#[derive(Template)]
#[template(path = "page.html")]
struct Html<'a> {
    page: &'a Page,
    data: &'a str,
    script: &'a str,
    script_hash: &'a str,
}

impl Page {
    pub fn render(mut self) -> Result<String> {
        self.findings.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        self.findings.truncate(FINDINGS_SHOWN);
        // Without `<`, no text can end the element that holds the document.
        let data = self.data.to_string().replace('<', "\\u003c").replace('>', "\\u003e");
        let script = [include_str!("../../templates/charts.js"), self.script].concat();
        let script_hash = base64::prelude::BASE64_STANDARD.encode(Sha256::digest(&script));
        Ok(Html { page: &self, data: &data, script: &script, script_hash: &script_hash }.render()?)
    }
}

/// Writes a page, over nothing but another page.
pub fn save(path: &Path, page: &str) -> Result<()> {
    let is_page =
        |text: String| text.is_empty() || text.trim_start().to_lowercase().starts_with("<!doctype html");
    ensure!(
        !path.is_file() || read_text(path, MAX_TEXT_BYTES).is_ok_and(is_page),
        "{} exists and is not an HTML page: choose another name",
        path.display()
    );
    write_file(path, page.as_bytes())
}

/// The plan report that a search or a tune left in its folder.
pub fn plan_report_in(folder: &Path) -> Option<String> {
    let page = read_text(&folder.join(FILE_NAME), MAX_TEXT_BYTES).ok()?;
    let is_theirs = ["trials", "configs"].iter().any(|name| folder.join(name).is_dir());
    (is_theirs && page.contains("<body data-report=\"plan\">")).then_some(page)
}

pub fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.0005 {
        return "under 0.1%".into();
    }
    format!("{:.*}%", usize::from(share.abs() < 0.095), 100.0 * share)
}

/// Such as `80% of 64.00 GiB`. Past the limit, it says by how much.
pub fn share_of_limit(bytes: f64, limit_bytes: f64) -> String {
    let limit = format_bytes(limit_bytes);
    if bytes > limit_bytes {
        format!("{} over the limit of {limit}", format_bytes(bytes - limit_bytes))
    } else {
        format!("{} of {limit}", percent(bytes / limit_bytes))
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
