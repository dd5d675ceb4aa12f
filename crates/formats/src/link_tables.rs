//! Tinker's two tables of point-to-point bandwidth: a row of sizes in MiB, and a row of GB/s.

use std::path::Path;

use profile_agent_core::io::{
    InputError, MAX_TEXT_BYTES, Numbers, Table, find_unit_slip, grouped_number, read_text,
};
use profile_agent_core::units::MIB;
use profile_agent_planner::cost::{Bandwidths, Links};

/// Within a node, and between nodes.
pub const LINK_FILES: [&str; 2] = ["p2p_intra_node.csv", "p2p_inter_node.csv"];
const SHAPE: &str = "a row of sizes in MiB and a row of GB/s";

pub fn has_links(folder: &Path) -> bool {
    LINK_FILES.iter().any(|name| folder.join(name).exists())
}

/// The names and contents of the tables for the links that were measured.
pub fn link_files(links: &Links) -> Vec<(String, String)> {
    let mut files = Vec::new();
    for (name, measured) in LINK_FILES.into_iter().zip([&links.within_node, &links.between_nodes]) {
        let Some(measured) = measured else { continue };
        // Every digit is kept, so that a search on the files equals one on the measurement.
        let sizes: Vec<_> = measured.points().iter().map(|(bytes, _)| (bytes / MIB).to_string()).collect();
        let speeds: Vec<_> = measured.points().iter().map(|(_, speed)| speed.to_string()).collect();
        files.push((name.to_owned(), format!("{}\n{}\n", sizes.join(","), speeds.join(","))));
    }
    files
}

pub fn read_link_table(path: &Path) -> Result<Bandwidths, InputError> {
    let table = Table::parse_by(path, &read_text(path, MAX_TEXT_BYTES)?, count_sizes)?;
    let columns: Vec<_> = table.columns().map(|(column, _)| (column, Numbers::Small)).collect();
    let table = table.with_numbers(columns);
    let mut rows = table.rows();
    let speeds = rows.next().ok_or_else(|| table.header_error(format!("expected {SHAPE}")))?;
    if let Some(extra) = rows.next() {
        return Err(extra.error(format!("expected only {SHAPE}")));
    }

    let mut points: Vec<(f64, f64)> = Vec::new();
    let mut named_speeds = Vec::new();
    for (column, name) in table.columns().filter(|(_, name)| !name.is_empty()) {
        let refusal = |cause: &str| table.header_error(cause).in_column(name);
        let bytes = size_in_mib(name).ok_or_else(|| refusal("not a size in MiB"))? * MIB;
        if points.iter().any(|(known, _)| *known == bytes) {
            return Err(refusal("the header has this size twice"));
        }
        let speed = speeds.positive(column)?;
        points.push((bytes, speed));
        named_speeds.push(((column, name), speed));
    }
    if let Some(slip) = find_unit_slip(named_speeds) {
        let reference = format!("the speed at {} MiB", slip.typical.1);
        return Err(speeds.error_in(slip.odd.0, slip.cause(&reference, "GB/s")));
    }
    Bandwidths::new(points).ok_or_else(|| InputError::new(path, "there are no sizes"))
}

fn size_in_mib(cell: &str) -> Option<f64> {
    grouped_number(cell).filter(|size| *size > 0.0)
}

/// The sizes are whole numbers, which tells their row from a title and from the speeds. Only the last can be
/// large enough for grouped digits, so a row that starts with `2.877` holds speeds.
fn count_sizes(cells: &csv::StringRecord) -> usize {
    let first = cells.get(0).and_then(|cell| cell.parse::<f64>().ok());
    if first.is_none_or(|size| size.fract() != 0.0) {
        return 0;
    }
    cells.iter().take_while(|cell| size_in_mib(cell).is_some_and(|size| size.fract() == 0.0)).count()
}
