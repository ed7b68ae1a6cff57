//! Prints results for people.

use serde_json::Value;

fn time(seconds: &Value) -> String {
    match seconds.as_f64().unwrap_or_default() {
        seconds if seconds < 1e-6 => format!("{:.0} ns", seconds * 1e9),
        seconds if seconds < 1e-3 => format!("{:.2} µs", seconds * 1e6),
        seconds => format!("{:.2} ms", seconds * 1e3),
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn number(value: &Value, scale: f64, digits: usize, unit: &str) -> String {
    value.as_f64().map_or(String::new(), |value| format!("{:.digits$}{unit}", value * scale))
}

fn verdict(result: &Value) -> &str {
    result["met"].as_bool().map_or("", |met| if met { "met" } else { "MISSED" })
}

fn contenders(result: &Value) -> impl Iterator<Item = &Value> {
    result["contenders"].as_array().into_iter().flatten()
}

fn print_row([name, median, spread, cpu, rate, ratio, target, verdict]: [&str; 8]) {
    let row = format!(
        "  {name:<32}{median:>11}{spread:>7}{cpu:>11}{rate:>9}{ratio:>10}{target:>9} {verdict}"
    );
    println!("{}", row.trim_end());
}

pub fn print_heading() {
    print_row(["", "time", "spread", "CPU time", "GB/s", "our speed", "target", ""]);
}

pub fn print(result: &Value) {
    let (work, unit) = (text(&result["work"]), text(&result["unit"]));
    if result["value"].is_number() {
        let [value, most] = ["value", "most"].map(|field| number(&result[field], 1.0, 2, unit));
        return println!("{work}: {value}, at most {most} {}", verdict(result));
    }
    println!("{work}");
    for one in contenders(result) {
        let [ratio, target] = ["ratio", "target"].map(|field| number(&one[field], 1.0, 2, "×"));
        let (spread, rate) =
            (number(&one["spread"], 100.0, 0, "%"), number(&one["gb_per_s"], 1.0, 1, ""));
        print_row([
            text(&one["name"]),
            &time(&one["time_s"]),
            &spread,
            &time(&one["cpu_s"]),
            &rate,
            &ratio,
            &target,
            verdict(one),
        ]);
    }
}

pub fn print_misses(results: &[Value]) {
    let judged = results
        .iter()
        .flat_map(|result| contenders(result).chain([result]).map(move |one| (result, one)));
    let judged: Vec<_> = judged.filter(|(_, one)| one["met"].is_boolean()).collect();
    let missed: Vec<_> = judged.iter().filter(|(_, one)| one["met"] == false).collect();
    println!("\n{} of {} targets met.", judged.len() - missed.len(), judged.len());
    for (result, one) in missed {
        println!(
            "Missed: {} {} {}",
            text(&result["work"]),
            text(&one["name"]),
            number(&one["ratio"], 1.0, 3, "×")
        );
    }
}
