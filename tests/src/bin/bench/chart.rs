//! The main figures as pairs of bars. Each pair has its own linear scale, from zero.

use crate::figure::{Figure, NEVER};
use crate::report::Report;

const WIDTH: usize = 760;
const MARGIN: usize = 16;
const BARS_START: usize = 110;
const LONGEST_BAR: f64 = 500.0;
const LINE: usize = 20;
const PAIR: usize = 3 * LINE + 12;
const OURS: &str = "#0b7285";
const THEIRS: &str = "#adb5bd";

pub fn draw(report: &Report) -> String {
    let charted = report.figures().filter(|figure| figure.charted);
    let pairs = charted.filter_map(|figure| Some((figure, figure.peer.as_ref()?)));
    let (mut body, mut top) = (String::new(), MARGIN);
    for (figure, peer) in pairs {
        let longest = figure.holdfast.max(peer.value);
        let title = escape(&figure.name);
        body += &format!("<g transform='translate({MARGIN} {top})'>\n");
        body += &format!("<text y='12' font-weight='bold'>{title}</text>\n");
        body += &bar(figure, 1, ("Holdfast", OURS), figure.holdfast, longest);
        body += &bar(figure, 2, (&peer.name, THEIRS), peer.value, longest);
        body += "</g>\n";
        top += PAIR;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{top}' \
         font-family='sans-serif' font-size='13' fill='#212529'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}

fn bar(figure: &Figure, line: usize, who: (&str, &str), value: f64, longest: f64) -> String {
    let share = if value == NEVER { 1.0 } else { value / longest };
    let length = (LONGEST_BAR * share).max(1.0) as usize;
    let (name, colour, label) = (escape(who.0), who.1, escape(&figure.show(value)));
    let (top, baseline, end) = (line * LINE, line * LINE + 12, BARS_START + length + 6);
    format!(
        "<text y='{baseline}'>{name}</text>\
         <rect x='{BARS_START}' y='{top}' width='{length}' height='15' fill='{colour}'/>\
         <text x='{end}' y='{baseline}'>{label}</text>\n"
    )
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
