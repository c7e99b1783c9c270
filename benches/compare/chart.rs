//! The README's chart.

use crate::emulated::SYSTEMD;
use crate::latency::HEADLINE;
use crate::report::{Report, Table};

const LEFT: f64 = 150.0;
const LONGEST_BAR: f64 = 420.0;
const ROW: usize = 30;

/// The tables that are drawn, and their captions.
const PANELS: [(&str, &str); 2] = [
    (HEADLINE, "cgroupfs driver"),
    (
        SYSTEMD,
        "systemd driver, in an emulated machine with Debian's crun",
    ),
];

/// A panel for each cgroup driver that was measured.
pub fn draw(report: &Report) -> Option<String> {
    let (mut top, mut panels) = (40, String::new());
    for (title, caption) in PANELS {
        let Some(table) = report.tables.iter().find(|table| table.title == title) else {
            continue;
        };
        let ratio = table.median("stockade standard") / table.median("crun");
        panels += &format!(
            "<text x='12' y='{}'>{caption}: {ratio:.2} of crun's time</text>\n",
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
