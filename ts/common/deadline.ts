import { addAbortListener } from 'node:events'
import { errorAt } from './errors'
import { afterAnyTime, type Cancel } from './timers'
import type { Address, Deadline } from './types'

export function nothing(): void {}

export function timedOut(address: Address, verb: string, timeoutMs: number | undefined): Error {
  return errorAt(address, 'ETIMEDOUT', `could not ${verb} in ${timeoutMs} ms`)
}

/** Calls `expire` once, with the error to reject with, unless the returned function is called first. */
export function watchDeadline(
  { timeoutMs, signal }: Deadline,
  address: Address,
  verb: string,
  expire: (reason: unknown) => void,
): () => void {
  if (signal === undefined && (timeoutMs === undefined || timeoutMs === Infinity)) return nothing
  let cancel: Cancel = nothing
  const aborts = signal && addAbortListener(signal, () => fire(signal.reason))
  const stop = () => {
    cancel()
    aborts?.[Symbol.dispose]()
  }
  const fire = (reason: unknown) => {
    stop()
    expire(reason)
  }
  if (timeoutMs !== undefined && timeoutMs !== Infinity)
    cancel = afterAnyTime(timeoutMs, () => fire(timedOut(address, verb, timeoutMs)))
  return stop
}
