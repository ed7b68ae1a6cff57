//! Finds how much more memory the process can use. Linux lets it allocate more than that, and kills
//! it when the excess is touched.

use std::path::Path;

/// Where a version of control groups keeps its figures.
struct Layout {
    mount: &'static str,
    /// What a line of `/proc/self/cgroup` lists as its controller.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count the file cache, which the system drops when it must.
    cache: [&'static str; 2],
}

const LAYOUTS: [Layout; 2] = [
    Layout {
        mount: "sys/fs/cgroup",
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    Layout {
        mount: "sys/fs/cgroup/memory",
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

/// The least memory left in any of: the machine, the process's control group, and that group's ancestors.
pub(crate) fn available_memory() -> usize {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> usize {
    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let machine = figure(&read(&root.join("proc/meminfo")), "MemAvailable:").map(|kib| kib << 10);
    let mut least = machine.unwrap_or(usize::MAX);
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let applies =
            |layout: &&Layout| controllers.split(',').any(|name| name == layout.controller);
        for layout in LAYOUTS.iter().filter(applies) {
            // A container may see its own group as the top one, under whatever name it has outside.
            for group in Path::new(group.trim_start_matches('/')).ancestors() {
                let folder = root.join(layout.mount).join(group);
                let number = |file| read(&folder.join(file)).trim().parse::<usize>().ok();
                let Some(limit) = number(layout.limit) else { continue };
                let stat = read(&folder.join("memory.stat"));
                let cache = layout.cache.iter().filter_map(|name| figure(&stat, name)).sum();
                let used = number(layout.usage).unwrap_or(0).saturating_sub(cache);
                least = least.min(limit.saturating_sub(used));
            }
        }
    }
    least
}

/// The number after `name` on the line that starts with it.
fn figure(report: &str, name: &str) -> Option<usize> {
    report.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&first| first == name).and(words.next())?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(groups: &str, files: &[(&str, &str)]) -> usize {
        let root = tempfile::tempdir().unwrap();
        let machine = [
            ("proc/meminfo", "MemTotal: 9 kB\nMemAvailable:   4 kB\n"),
            ("proc/self/cgroup", groups),
        ];
        let in_groups = files.iter().map(|(path, text)| (format!("sys/fs/cgroup/{path}"), *text));
        for (path, text) in
            machine.map(|(path, text)| (path.into(), text)).into_iter().chain(in_groups)
        {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn the_tightest_group_counts_and_its_file_cache_does_not() {
        assert_eq!(available_with("0::/\n", &[("memory.max", "max\n")]), 4096);
        let nested = [
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "900\n"),
            ("pod/memory.stat", "anon 300\nactive_file 200\ninactive_file 400\n"),
            ("pod/a:b/memory.max", "2000\n"),
            ("pod/a:b/memory.current", "100\n"),
            ("other/memory.max", "1\n"),
        ];
        assert_eq!(available_with("0::/pod/a:b\n", &nested), 700);
    }

    #[test]
    fn an_older_container_is_found_under_another_name_than_its_own() {
        let files = [
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.usage_in_bytes", "400\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n"),
        ];
        assert_eq!(available_with("5:cpu:/\n4:memory,pids:/docker/1f\n0::/\n", &files), 150);
    }
}
