// The diagnostics channels. docs/operating.md says what each publishes.
import { channel, type TracingChannel, tracingChannel } from 'node:diagnostics_channel'

export const CONNECTION_OPEN = channel('weftnet:connection:open')
export const CONNECTION_CLOSE = channel('weftnet:connection:close')
export const RAIL = channel('weftnet:rail')
export const CALL: TracingChannel<unknown, object> = tracingChannel('weftnet:call')
export const SERVE: TracingChannel<unknown, object> = tracingChannel('weftnet:serve')

/** Node has this as `hasSubscribers` only from 20.13. */
export function isTraced({ start, end, asyncStart, asyncEnd, error }: TracingChannel<unknown, object>): boolean {
  return (
    start.hasSubscribers ||
    end.hasSubscribers ||
    asyncStart.hasSubscribers ||
    asyncEnd.hasSubscribers ||
    error.hasSubscribers
  )
}
