//! `ucx-comm-run`, mostly with shell scripts for ranks.

use std::collections::BTreeSet;
use std::env;
use std::path::Path;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::time::sleep;
use ucx_comm::{Context, Group, Message};

use crate::program::{finish, in_time, program, read_through, run};

const LAUNCHER: &str = env!("CARGO_BIN_EXE_ucx-comm-run");

#[tokio::test]
async fn each_rank_learns_its_place_and_its_lines_are_prefixed() {
    let script = r#"test -d "$UCXCOMM_FOLDER" && test -z "$UCXCOMM_ADDRESS$(cat)" || exit 1
        echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE; printf %s "$UCXCOMM_FOLDER" >&2"#;
    let output = run(ranks(11, script).env("UCXCOMM_ADDRESS", "127.0.0.1:1")).await;
    let expected: Vec<_> = (0..11).map(|rank| format!("[{rank:2}] {rank} {rank} 11 11")).collect();
    assert_eq!(sorted(&output.succeeded().stdout), expected);
    let folders: BTreeSet<_> = output.stderr.lines().map(|line| &line[5..]).collect();
    assert_eq!((folders.len(), output.stderr.lines().count()), (1, 11), "{output:#?}");
    assert!(!Path::new(folders.first().unwrap()).exists());
}

/// The ranks are this very test, in its other role.
#[tokio::test]
async fn the_ranks_form_a_group_whatever_launcher_is_outside() {
    if env::var_os("TEST_AS_RANK").is_some() {
        let group = Group::from_env(&Context::new().unwrap()).await.unwrap();
        let all = group.all_gather(Message::new(&group.rank()).unwrap()).await.unwrap();
        let ranks: Vec<usize> = all.iter().map(|message| message.header().unwrap()).collect();
        eprintln!("{} of {ranks:?}", group.rank());
        return group.close().await.unwrap();
    }
    let mut command = program(LAUNCHER);
    command.args(["-n", "3"]).arg(env::current_exe().unwrap());
    command.args(["--nocapture", "run::the_ranks_form_a_group"]).env("TEST_AS_RANK", "1");
    command.envs([("OMPI_COMM_WORLD_RANK", "5"), ("RANK", "7"), ("MASTER_ADDR", "127.0.0.1")]);
    let output = run(&mut command).await;
    for rank in 0..3 {
        let line = format!("[{rank}] {rank} of [0, 1, 2]\n");
        assert!(output.succeeded().stderr.contains(&line), "{output:#?}");
    }
}

#[tokio::test]
async fn the_programs_flags_are_its_own() {
    let output =
        run(program(LAUNCHER).args(["-n", "1", "printf", "%s,", "-n", "a b", "--gpus"])).await;
    assert_eq!(output.succeeded().stdout, "[0] -n,a b,--gpus,\n");
}

#[tokio::test]
async fn mpiruns_flag_for_the_number_of_ranks_is_taken() {
    let output = run(program(LAUNCHER).args(["-np", "2", "printf", "%s", "-np"])).await;
    assert_eq!(sorted(&output.succeeded().stdout), ["[0] -np", "[1] -np"]);
}

#[tokio::test]
async fn lines_are_neither_mixed_nor_lost() {
    let output = run(&mut ranks(4, r"seq 20000; printf '%0100000d\377\n' $RANK")).await;
    for rank in 0..4 {
        let prefix = format!("[{rank}] ");
        let lines = output.succeeded().stdout.lines().filter_map(|line| line.strip_prefix(&prefix));
        let long = format!("{}{rank}\u{fffd}", "0".repeat(99_999));
        assert!(lines.eq((1..=20_000).map(|number| number.to_string()).chain([long])));
    }
}

#[tokio::test]
async fn a_failed_rank_is_named_and_gives_its_status() {
    for (ending, status, words) in
        [("exit 3", 3, "exited with status 3"), ("kill -9 $$", 137, "died: signal: 9 (SIGKILL)")]
    {
        let script = format!("if [ $RANK = 1 ]; then echo $$; {ending}; fi; sleep 600");
        let output = run(&mut ranks(3, &script)).await;
        let pid = output.stdout.strip_prefix("[1] ").unwrap().trim();
        assert_eq!(output.stderr, format!("error: rank 1 (pid {pid}) {words}\n"));
        assert_eq!(output.status.code(), Some(status));
    }
}

#[tokio::test]
async fn a_rank_that_ends_well_stops_no_other() {
    let script = r#"cd "$UCXCOMM_FOLDER"
        if [ $RANK = 0 ]; then echo $$ > new; mv new pid; exit; fi
        until [ -e pid ] && grep -q 'State:.Z' /proc/$(cat pid)/status; do sleep 0.05; done
        sleep 0.2; echo last"#;
    assert_eq!(run(&mut ranks(2, script)).await.succeeded().stdout, "[1] last\n");
}

#[tokio::test]
async fn ranks_that_ignore_the_request_are_killed_with_their_children() {
    let (launcher, pids) = started(2, "trap '' TERM; sleep 600 & echo $$ $!; wait").await;
    kill(pids[0], Signal::KILL);
    assert_eq!(finish(launcher).await.status.code(), Some(137));
    all_gone(&pids).await;
}

#[tokio::test]
async fn a_signal_is_passed_on() {
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::QUIT, "QUIT")] {
        let script = format!("trap 'echo bye; exit' {name}; sleep 600 & echo $$ $!; wait");
        let (launcher, pids) = started(2, &script).await;
        kill(launcher.id().unwrap(), signal);
        let output = finish(launcher).await;
        assert_eq!(output.status.code(), Some(128 + signal.as_raw()));
        assert_eq!(sorted(&output.stdout), ["[0] bye", "[1] bye"]);
        assert!(output.stderr.ends_with("interrupted\n"), "{output:#?}");
        all_gone(&pids).await;
    }
}

#[tokio::test]
async fn a_hang_up_is_ignored_under_nohup() {
    let script = "kill -HUP $PPID; sleep 0.3; echo alive";
    let output = run(program("nohup").args([LAUNCHER, "-n", "1", "sh", "-c", script])).await;
    assert_eq!(output.succeeded().stdout, "[0] alive\n");
}

#[tokio::test]
async fn ranks_end_with_a_killed_launcher() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = ranks(2, "echo $$; exec sleep 600");
    let mut launcher = command.env("TMPDIR", folder.path()).spawn().unwrap();
    let pids = pids(&mut launcher, 2).await;
    launcher.kill().await.unwrap();
    all_gone(&pids).await;
}

#[tokio::test]
async fn a_reader_who_stops_does_not_keep_the_ranks_alive() {
    let (mut launcher, pids) = started(1, "echo $$; exec yes").await;
    kill(launcher.id().unwrap(), Signal::TERM);
    all_gone(&pids).await;
    drop(launcher.stdout.take());
    assert_eq!(finish(launcher).await.status.code(), Some(143));

    let (mut launcher, _) = started(1, "echo $$; exec yes").await;
    drop(launcher.stdout.take());
    assert!(!finish(launcher).await.status.success());
}

#[tokio::test]
async fn what_a_rank_leaves_running_does_not_hold_up_the_end() {
    // Job control gives the second one a process group of its own, in which it outlives the run.
    let script = "sleep 600 & echo $!; set -m; sleep 600 & echo $!";
    let output = run(program(LAUNCHER).args(["-n", "1", "bash", "-c", script])).await;
    let pids: Vec<u32> = output.stdout.lines().map(|line| line[4..].parse().unwrap()).collect();
    kill(pids[1], Signal::KILL);
    output.succeeded();
    all_gone(&pids).await;
}

#[tokio::test]
async fn bad_flags_get_one_clear_error() {
    for (flags, words) in [
        ("true", "--ranks"),
        ("-n 0 true", "--ranks"),
        ("-n many true", "--ranks"),
        ("-n 2", "PROGRAM"),
        ("-n 2 -- no-such-program", "give its path"),
        ("-n 2 -- /dev/null", "executable"),
        ("--gpus -- true", "found no GPU"),
    ] {
        run(program(LAUNCHER).args(flags.split(' '))).await.failed_with(words);
    }
}

fn ranks(count: usize, script: &str) -> Command {
    let mut command = program(LAUNCHER);
    command.args(["-n", &count.to_string(), "--", "sh", "-c", script]);
    command
}

/// Starts ranks that each print a line of process ids, and returns those.
async fn started(count: usize, script: &str) -> (Child, Vec<u32>) {
    let mut launcher = ranks(count, script).spawn().unwrap();
    let pids = pids(&mut launcher, count).await;
    (launcher, pids)
}

async fn pids(launcher: &mut Child, lines: usize) -> Vec<u32> {
    let mut pids = Vec::new();
    for _ in 0..lines {
        let line = read_through(launcher.stdout.as_mut().unwrap(), "\n").await;
        pids.extend(line.split_whitespace().skip(1).map(|pid| pid.parse::<u32>().unwrap()));
    }
    pids
}

/// An orphan that has died may wait long to be reaped, but has no command line.
async fn all_gone(pids: &[u32]) {
    let lives = |pid| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|c| !c.is_empty());
    in_time(async {
        while pids.iter().any(lives) {
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

fn kill(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}
