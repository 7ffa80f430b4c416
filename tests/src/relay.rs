//! Adds latency to one host's link. The kernel may lack netem, so a relay process forwards the frames.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::{Network, Process, get_rank_arguments, make_rank_command};

impl Network {
    /// Adds `one_way_delay` to each direction of the link of `host_index`, while the returned process runs.
    pub fn add_link_delay(&self, host_index: usize, one_way_delay: Duration) -> Result<Process> {
        let mut command = make_rank_command(run_relay, one_way_delay);
        self.switch.set_command_namespace(&mut command);
        let mut relay_process = Process::spawn_command(command)?;
        relay_process.wait_for_line("relaying")?;
        self.switch.run_script(&format!(
            "ip link add far up type bridge; ip link set p{host_index} master far
             ip link set outer up master far txqueuelen 10000; ip link set inner up master br0 txqueuelen 10000"
        ))?;
        Ok(relay_process)
    }
}

fn create_tap_device(name: &str) -> Result<File> {
    let file = File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: an all-zero `ifreq` is valid, and `TUNSETIFF` takes a pointer to an `ifreq`.
    let status = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as _);
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as _;
        libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &request)
    };
    ensure!(status == 0, "cannot create TAP device {name}: TUNSETIFF returned {status}, expected 0");
    Ok(file)
}

fn run_relay() -> Result<()> {
    let (outer, inner, delay) =
        (create_tap_device("outer")?, create_tap_device("inner")?, get_rank_arguments::<Duration>());
    println!("relaying");
    std::thread::scope(|scope| {
        for (mut source, mut destination) in [(&outer, &inner), (&inner, &outer)] {
            let (sender, frames) = std::sync::mpsc::sync_channel(10_000);
            scope.spawn(move || {
                let mut frame = [0; 2048];
                while source
                    .read(&mut frame)
                    .is_ok_and(|len| sender.send((Instant::now() + delay, frame[..len].to_vec())).is_ok())
                {
                }
            });
            scope.spawn(move || {
                for (delivery_time, frame) in frames {
                    std::thread::sleep(delivery_time.saturating_duration_since(Instant::now()));
                    _ = destination.write(&frame);
                }
            });
        }
    });
    Ok(())
}
