//! The README's chart.

use crate::latency::HEADLINE;
use crate::report::Report;

const LEFT: f64 = 150.0;
const LONGEST_BAR: f64 = 420.0;
const ROW: usize = 30;

/// A bar for each contender in the headline measure, if that was taken.
pub fn draw(report: &Report) -> Option<String> {
    let mut rows: Vec<_> = report
        .tables
        .iter()
        .find(|table| table.title == HEADLINE)?
        .rows
        .iter()
        .collect();
    rows.sort_by(|a, b| a.median.total_cmp(&b.median));
    let longest = rows.last()?.median;
    let bars = rows.iter().enumerate().map(|(index, row)| {
        let (top, width) = (44 + index * ROW, row.median / longest * LONGEST_BAR);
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
    let (height, bars) = (52 + rows.len() * ROW, bars.collect::<String>());
    Some(format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='660' height='{height}' font-family='sans-serif' font-size='14'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='24' font-weight='bold'>Median time to run /bin/true with a Docker-style seccomp profile</text>\n\
         {bars}</svg>\n"
    ))
}
