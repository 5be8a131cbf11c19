// Deadlines that count only the time in which a connection does not move, so that a slow link does not trip them.
import type { Progress } from '../binding'
import { watch } from '../common/deadline'
import { errorAt } from '../common/errors'
import { after } from '../common/timers'
import type { Address, Deadline } from '../common/types'
import type { Driver } from './driver'

/** How long a call that is given no `timeoutMs` may go without progress. */
export const STALL_MS = 10_000
const CHECK_MS = 250

/** Calls `expire` once, when nothing has moved for as long as `limitMs` says, unless the returned function is called. */
export function watchForStall(
  driver: Driver,
  connection: number,
  limitMs: (progress: Progress) => number,
  expire: () => void,
): () => void {
  let seen = driver.core.progress(connection).count
  // Checks are counted and not timed, so that time in which this thread was blocked counts as one.
  let stillMs = 0
  const check = () => {
    const progress = driver.core.progress(connection)
    stillMs = progress.count === seen ? stillMs + CHECK_MS : 0
    seen = progress.count
    if (stillMs >= limitMs(progress)) expire()
    else cancel = after(CHECK_MS, check)
  }
  let cancel = after(CHECK_MS, check)
  return () => cancel()
}

/** Like `watch`, for a call whose default deadline is a stall. A `timeoutMs` that the caller gave is a total. */
export function watchOrStall(
  driver: Driver,
  connection: number,
  deadline: Deadline,
  address: Address,
  doing: string,
  expire: (reason: unknown) => void,
): () => void {
  const stopWatching = watch(deadline, address, doing, expire)
  if (deadline.timeoutMs !== undefined) return stopWatching
  const stalled = () => expire(errorAt(address, 'ETIMEDOUT', `could not ${doing}: nothing moved for ${STALL_MS} ms`))
  const stopChecking = watchForStall(driver, connection, () => STALL_MS, stalled)
  return () => {
    stopWatching()
    stopChecking()
  }
}
