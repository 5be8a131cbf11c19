import { afterRunning, CLOCK } from './clock'
import { errorAt } from './errors'
import { watchSignal } from './signals'
import type { Cancel } from './timers'
import type { Address, Deadline } from './types'

export function nothing(): void {}

export function timedOut(address: Address, verb: string, timeoutMs: number | undefined): Error {
  return errorAt(address, 'ETIMEDOUT', `could not ${verb} in ${timeoutMs} ms`)
}

/**
 * Calls `expire` once, with the error to reject with, unless the returned function is called first. A `timeoutMs` is a
 * total. Without one, `defaultMs` holds, which leaves out this thread's own pauses.
 */
export function watchDeadline(
  { timeoutMs, signal }: Deadline,
  address: Address,
  verb: string,
  expire: (reason: unknown) => void,
  defaultMs = Infinity,
): Cancel {
  const ms = timeoutMs ?? defaultMs
  if (signal === undefined && ms === Infinity) return nothing
  const stop = () => {
    stopTimer()
    stopListening()
  }
  const fire = (reason: unknown) => {
    stop()
    expire(reason)
  }
  const timeOut = () => fire(timedOut(address, verb, ms))
  const startTimer = () => (timeoutMs === undefined ? afterRunning(CLOCK, ms, timeOut) : CLOCK.after(ms, timeOut))
  const stopTimer = ms === Infinity ? nothing : startTimer()
  const stopListening = signal ? watchSignal(signal, () => fire(signal.reason)) : nothing
  return stop
}
