use rustix::process::Signal;

use crate::run::{ENDLESS, Run, command, kill};

#[tokio::test]
async fn a_killed_worker_is_named() {
    for backend in ["ucx", "tcp"] {
        let flags = format!("-o host --chunks-per-dev 3 --backend {backend} {ENDLESS}");
        let run = Run::start(&mut command(&flags));
        let victim = run.busy_workers(3).await[1];
        kill(victim, Signal::KILL);
        run.finish().await.failed_with(&format!("worker 1 (pid {victim}) died"));
    }
}

#[tokio::test]
async fn workers_end_with_their_launcher() {
    for signal in [Signal::INT, Signal::KILL] {
        let run = Run::start(&mut command(&format!("-o host --chunks-per-dev 2 {ENDLESS}")));
        run.busy_workers(2).await;
        kill(run.pid, signal);
        assert!(!run.finish().await.status.success());
    }
}

#[tokio::test]
async fn bad_flags_get_one_clear_error() {
    for (flags, words) in [
        ("--chunk-size 0", "--chunk-size"),
        ("--chunk-size -5", "--chunk-size"),
        ("--chunk-size 1000000000 --chunks-per-dev 1000", "use a smaller --chunk-size"),
        ("--chunks-per-dev 0", "--chunks-per-dev"),
        ("--chunks-per-dev 1000 -d 0,1", "2000 workers; the most is 1024"),
        ("--frac-match 1.5", "from 0 to 1"),
        ("--frac-match NaN", "from 0 to 1"),
        ("--iter 0", "--iter"),
        ("--devs a", "--devs"),
        ("--rmm-init-pool-size lots", "--rmm-init-pool-size"),
        ("-o cuda", "use -o host"),
        ("--cuda-profile", "use -o cuda"),
        ("-l 0.0.0.0", "one of this host's IP addresses"),
        ("--server", "--num-workers"),
        ("--num-workers 4", "--server"),
        ("--port 4000", "--server"),
        ("--node-idx 1", "--server-address"),
        ("--server-address 127.0.0.1:1", "--node-idx"),
        ("--report /dev/null/a.html --warmup-iter 1000000000", "cannot write the report"),
    ] {
        let mut command = command(flags);
        Run::start(command.env("CUDA_VISIBLE_DEVICES", "")).finish().await.failed_with(words);
    }
}
