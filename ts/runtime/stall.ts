// The timer for the crate's `StallWatch`, which says when a connection has gone too long without moving.
import type { StallWatch } from '../binding'
import { watchDeadline } from '../common/deadline'
import { errorAt } from '../common/errors'
import { after, type Cancel } from '../common/timers'
import type { Address, Deadline } from '../common/types'
import type { Driver } from './driver'
import { native } from './native'

/** Calls `expire` once, unless it is cancelled first. */
export function runStallWatch(watch: StallWatch, address: Address, expire: (reason: Error) => void): Cancel {
  const check = () => {
    const failure = watch.check()
    if (failure) expire(errorAt(address, failure.code, failure.message))
    else cancel = after(native.STALL_CHECK_MS, check)
  }
  let cancel = after(native.STALL_CHECK_MS, check)
  return () => cancel()
}

/** Like `watchDeadline`, for a call whose default deadline is a stall. A `timeoutMs` that the caller gave is a total. */
export function watchDeadlineOrStall(
  driver: Driver,
  connection: number,
  deadline: Deadline,
  address: Address,
  verb: string,
  expire: (reason: unknown) => void,
): Cancel {
  const stopWatching = watchDeadline(deadline, address, verb, expire)
  if (deadline.timeoutMs !== undefined) return stopWatching
  const stopChecking = runStallWatch(driver.core.connections.watchForStall(connection, verb), address, expire)
  return () => {
    stopWatching()
    stopChecking()
  }
}
