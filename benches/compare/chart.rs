//! The README's chart.

use crate::emulated::SYSTEMD;
use crate::report::{Report, Table};
use crate::{gvisor, latency};

const LEFT: f64 = 180.0;
const LONGEST_BAR: f64 = 390.0;
const ROW: usize = 30;

const NATIVE: [&str; 2] = ["stockade standard", "crun"];

/// The tables that are drawn, their captions, and the two rows that each caption compares.
const PANELS: [(&str, &str, [&str; 2]); 3] = [
    (
        gvisor::HEADLINE,
        "untrusted, with a spare guest",
        [gvisor::WARM, gvisor::STOCK],
    ),
    (latency::HEADLINE, "standard, cgroupfs driver", NATIVE),
    (
        SYSTEMD,
        "standard, systemd driver, in an emulated machine",
        NATIVE,
    ),
];

/// A panel for each of those that was measured.
pub fn draw(report: &Report) -> Option<String> {
    let (mut top, mut panels) = (40, String::new());
    for (title, caption, [ours, peer]) in PANELS {
        let Some(table) = report.tables.iter().find(|table| table.title == title) else {
            continue;
        };
        let ratio = table.median(ours) / table.median(peer);
        panels += &format!(
            "<text x='12' y='{}'>{caption}: {ratio:.2} of {peer}'s time</text>\n",
            top + 15
        );
        panels += &bars(table, top + ROW)?;
        top += (table.rows.len() + 1) * ROW + 10;
    }
    (!panels.is_empty()).then(|| format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='660' height='{top}' font-family='sans-serif' font-size='14'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='24' font-weight='bold'>Median time to run /bin/true with a Docker-style seccomp profile</text>\n\
         {panels}</svg>\n"
    ))
}

fn bars(table: &Table, top: usize) -> Option<String> {
    let mut rows = Vec::from_iter(&table.rows);
    rows.sort_by(|a, b| a.median.total_cmp(&b.median));
    let longest = rows.last()?.median;
    let bars = rows.iter().enumerate().map(|(index, row)| {
        let (top, width) = (top + index * ROW, row.median / longest * LONGEST_BAR);
        let colour = if row.name.starts_with("stockade") {
            "#1a7f5a"
        } else {
            "#9aa3ab"
        };
        let (line, name, median) = (top + 15, &row.name, row.median);
        format!(
            "<text x='{}' y='{line}' text-anchor='end'>{name}</text>\
             <rect x='{LEFT}' y='{top}' width='{width:.0}' height='20' fill='{colour}'/>\
             <text x='{:.0}' y='{line}'>{median:.1} ms</text>\n",
            LEFT - 10.0,
            LEFT + width + 8.0,
        )
    });
    Some(bars.collect())
}
