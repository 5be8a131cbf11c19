// Tells the drivers that are in use when the process is about to exit.

interface Stoppable {
  beforeExit(): void
  stop(): void
}

/** Those with anything open. The rest may be collected, which stops their threads. */
const inUse = new Set<Stoppable>()
let isWatchingExit = false

export function setInUse(driver: Stoppable, isInUse: boolean): void {
  if (isInUse) inUse.add(driver)
  else inUse.delete(driver)
  if (!isWatchingExit) watchExit()
}

function watchExit(): void {
  isWatchingExit = true
  process.on('beforeExit', () => {
    for (const driver of inUse) driver.beforeExit()
  })
  // `process.exit()` runs no cleanup hook, and libfabric's destructor must not meet a running thread.
  process.on('exit', () => {
    for (const driver of inUse) driver.stop()
  })
}
